"""The tables of the `builtin_options` union, in the notation of `flatbuffer`."""

# Tag 1 comes first. Every scalar defaults to 0, whatever ONNX's default is.
KNE = (
    "ClipOptions min:f max:f",
    "EluOptions alpha:f",
    "HardSigmoidOptions alpha:f beta:f",
    "LeakyReluOptions alpha:f",
    "SeluOptions alpha:f gamma:f",
    "ShrinkOptions bias:f lambd:f",
    "SoftmaxOptions axis:i",
    "ThresholdedReluOptions alpha:f",
    "BatchNormalizationOptions epsilon:f momentum:f",
    "ConstantOptions values:[f",
    "ConvOptions dilations:[i kernel_shape:[i pads:[i strides:[i group:I",
    "ConvTransposeOptions dilations:[i group:I kernel_shape:[i pads:[i strides:[i "
    "output_padding:[i conv_pads:[i",
    "PadOptions mode:s pads:[i value:f",
    "UpsampleOptions mode:s vscale:f hscale:f",
    "CastOptions to:i",
    "DepthToSpaceOptions blocksize:I mode:s",
    "DropoutOptions ratio:f",
    "FlattenOptions axis:i",
    "GatherOptions axis:i",
    "GatherElementsOptions axis:i",
    "GemmOptions alpha:f beta:f broadcast:I transA:I transB:I",
    "GRUOptions activation_alpha:[f activation_beta:[f activations:[s clip:f direction:s "
    "hidden_size:i linear_before_reset:i",
    "HardmaxOptions axis:i",
    "LSTMOptions activation_alpha:[f activation_beta:[f activations:[s clip:f direction:s "
    "hidden_size:i input_forget:i",
    "NonMaxSuppressionOptions center_point_box:i",
    "OneHotOptions axis:i",
    "ReduceBaseOptions axes:[i keepdims:i noop_with_empty_axes:i",
    "ResizeOptions coordinate_transformation_mode:s cubic_coeff_a:f exclude_outside:i "
    "extrapolation_value:f mode:s nearest_mode:s",
    "ROIAlignOptions coordinate_transformation_mode:s mode:s output_height:i output_width:i "
    "sampling_ratio:i spatial_scale:f",
    "SpaceToDepthOptions blocksize:I",
    "SqueezeOptions axes:[i",
    "TransposeOptions perm:[i",
    "UnsqueezeOptions axes:[i",
    "KneronChannelShuffleOptions mode:s group:i",
    "KneronChannelSplitOptions mode:s",
    "KneronDownSampleOptions pads:[i strides:[i offsets:[i",
    "KneronMaxRoiPoolOptions pooled_shape:[i roi_kernel:[i",
    "KneronResizeOptions mode:i near_mode:i pad_mode:i phase_init:[f delta:[f output_size:[i",
    "KneronSpaceToDepthOptions blocksize:i mode:s",
    "KneronSwishOptions alpha:f",
    "KneronUpsampleZeroFillOptions upsample_scale:i align_corner:i upsample_scale_v:[i",
    "AveragePoolOptions base:PoolBaseOptions count_include_pad:i ceil_mode:i",
    "FusionOptions node_list:[Operator",
    "SliceHeaderOptions kGroupID:i kRepeatTimes:i group_nodes:[Operator need_cut:?",
    "SliceTailOptions group_id:I",
    "BitShiftOptions direction:s",
    "ConcatOptions axis:i",
    "ModOptions fmod:i",
    "MysteryOptions op_type:s attributes:[ConstData",
    "InstanceNormalizationOptions epsilon:f",
    "LpNormalizationOptions axis:i p:i",
    "LRNOptions alpha:f beta:f bias:f size:i",
    "PoolBaseOptions auto_pad:s kernel_shape:[i pads:[i strides:[i",
    "GlobalLpPoolOptions p:i",
    "MaxPoolOptions base:PoolBaseOptions dilations:[i ceil_mode:i storage_order:i",
    "MaxRoiPoolOptions pooled_shape:[i spatial_scale:f",
    "MaxUnpoolOptions base:PoolBaseOptions",
    "SliceOptions axes:[i starts:[i ends:[i steps:[i",
    "MultinomialOptions sample_size:i seed:f",
    "RandomUniformLikeOptions high:f low:f seed:f",
    "ReverseSequenceOptions batch_axis:i time_axis:i",
    "EyeLikeOptions dtype:i k:i",
    "MeanVarianceNormalizationOptions axes:[i",
    "IsInfOptions detect_negative:i detect_positive:i",
    "LpPoolOptions base:PoolBaseOptions dilations:[i ceil_mode:i p:i",
    "CenterCropPadOptions axes:[i",
    "ArgMaxOptions axis:i keepdims:i select_last_index:i",
    "ArgMinOptions axis:i keepdims:i select_last_index:i",
    "CeluOptions alpha:f",
    "LogSoftmaxOptions axis:i",
    "LayerNormalizationOptions axis:i epsilon:f stash_type:i",
    "ConvIntegerOptions dilations:[i kernel_shape:[i pads:[i strides:[i group:i",
    "CumSumOptions exclusive:i reverse:i",
    "DequantizeLinearOptions axis:i",
    "GridSampleOptions align_corners:i mode:s padding_mode:s",
    "CompressOptions axis:i axis_set:?",
    "GroupNormalizationOptions epsilon:f num_groups:i",
    "KneronRollOptions shifts:[i axes:[i",
    "EinsumOptions equation:s",
    "KneronScaleOptions axis:i",
    "GatherNDOptions batch_dims:i",
)

# A setup.bin has other fields in these tables, and other tables from tag 61 on.
_SETUP_VARIANTS = (
    "ROIAlignOptions mode:s output_height:i output_width:i sampling_ratio:i spatial_scale:f",
    "KneronSpaceToDepthOptions blocksize:i",
    "MysteryOptions id:I type:s",
)
_SETUP_TAIL = (
    "EyeLikeOptions dtype:i k:i",
    "MeanVarianceNormalizationOptions axes:[i",
    "IsInfOptions detect_negative:i detect_positive:i",
    "LpPoolOptions dilations:[i ceil_mode:i p:i",
    "CenterCropPadOptions axes:[i",
)


def options_table(tag: int, kne_version: "tuple[int, ...] | None" = None) -> "str | None":
    """The slot table for a union tag of a setup.bin, or of a KNE of this schema version."""
    if kne_version is None and tag > 60:
        return _SETUP_TAIL[tag - 61] if tag - 61 < len(_SETUP_TAIL) else None
    if not 0 < tag <= len(KNE):
        return None
    table = KNE[tag - 1]
    if kne_version is None or (tag == 29 and kne_version < (3, 0, 15)):
        prefix = table[: table.find(" ") + 1]
        for variant in _SETUP_VARIANTS:
            if variant.startswith(prefix):
                return variant
    return table
