"""The parts of the TFLite file format that we read, as slot tables of `core.flatbuffer`."""

TABLES = (
    "Model version:I operator_codes:[OperatorCode subgraphs:[SubGraph description:s "
    "buffers:[Buffer",
    "OperatorCode old_code:b custom_code:s version:i=1 code:i",
    "SubGraph tensors:[Tensor inputs:[i outputs:[i operators:[Operator",
    "Tensor shape:[i type:b buffer:I name:s quantization:Quantization is_variable:? "
    "sparsity:Sparsity",
    "Quantization min:[f max:[f scale:[f zero_point:[q details_type:B details:* axis:i",
    "Sparsity order:[i block_map:[i levels:[Level",
    "Level compressed:b size:i segments_type:B segments:* indices_type:B indices:*",
    "Operator code_index:I inputs:[i outputs:[i options_type:B options:* custom_options:[B",
    "Buffer data:[B offset:Q size:Q",
)
INDEX_VECTORS = {1: "Indices values:[i", 2: "Indices values:[H", 3: "Indices values:[B"}

INT4 = 17
DTYPES = {
    0: "float32",
    1: "float16",
    2: "int32",
    3: "uint8",
    4: "int64",
    6: "bool",
    7: "int16",
    9: "int8",
    10: "float64",
    12: "uint64",
    15: "uint32",
    16: "uint16",
    INT4: "int8",
}
PADDINGS = ("same", "valid")
ACTIVATIONS = ("none", "relu", "relu_n1_to_1", "relu6", "tanh", "sign_bit")

_WINDOW = "padding:b strides_x:i strides_y:i"
_DILATIONS = "dilations_x:i=1 dilations_y:i=1"
_POOL = f"{_WINDOW} kernel_x:i kernel_y:i activation:b"
# The slots of each operation's options, named as the builder's options are.
OPTIONS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV", "L2_NORMALIZATION"), "activation:b"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "keep_dims:?"),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), "block_size:i"),
    **dict.fromkeys(("PACK", "UNPACK"), "parts:i axis:i"),
    "CONV_2D": f"{_WINDOW} activation:b {_DILATIONS}",
    "DEPTHWISE_CONV_2D": f"{_WINDOW} depth_multiplier:i activation:b {_DILATIONS}",
    "TRANSPOSE_CONV": f"{_WINDOW} activation:b",
    "MAX_POOL_2D": _POOL,
    "AVERAGE_POOL_2D": _POOL,
    "FULLY_CONNECTED": "activation:b weights_format:b keep_dims:?",
    "BATCH_MATMUL": "adjoint_x:? adjoint_y:?",
    "CONCATENATION": "axis:i activation:b",
    "SOFTMAX": "beta:f",
    "LEAKY_RELU": "alpha:f",
    "RESHAPE": "shape:[i",
    "SQUEEZE": "axes:[i",
    "GATHER": "axis:i",
    "MIRROR_PAD": "symmetric:b",
    "RESIZE_BILINEAR": "unused_height:i unused_width:i align_corners:? half_pixel_centers:?",
    "RESIZE_NEAREST_NEIGHBOR": "align_corners:? half_pixel_centers:?",
    "STRIDED_SLICE": "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i "
    "offset:?",
}

# In the order of their codes.
_OPERATIONS = """
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1
RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS
SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE
UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT
LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG
PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE
EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD
REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV
REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU
SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE
RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D
IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS
RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE
RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT
"""
OPERATIONS = tuple(_OPERATIONS.split())
