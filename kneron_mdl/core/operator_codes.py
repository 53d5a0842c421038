"""The codes of the CPU operators, which setup.bin and KNE share. They are arbitrary numbers."""

# Lines of text take far less heap than a dictionary. "Col2lm" is the vendor's spelling.
_CODES = (
    " Abs=e8f80b47 Acos=edd97737 Acosh=30b37905 Add=64521b3c And=e7b3ee1e ArgMax=3ea3de7b ",
    " ArgMin=e7325d01 Asin=2e5b01ae Asinh=cbd19002 Atan=1c6c490b Atanh=61e77e1 ",
    " AveragePool=8ebf9ca2 BatchNormalization=87bdcf00 Bernoulli=d6b5681f BitShift=463b838c ",
    " BitwiseAnd=ef851a31 BitwiseNot=69cb6491 BitwiseOr=29dd0985 BitwiseXor=d04d6b45 ",
    " BlackmanWindow=8df6b1e8 Cast=6d8fc5a2 CastLike=deeccee5 Ceil=23f91980 Celu=68d0770e ",
    " CenterCropPad=69fc0a3f Clip=3b69583b Col2lm=702630a6 Compress=64f52b09 Concat=1033cb99 ",
    " ConcatFromSequence=b5dcff98 Constant=2c3273c5 ConstantOfShape=28335881 Conv=5568ee8f ",
    " ConvInteger=c5ac727f ConvTranspose=c4a7e1ce Cos=9bf645b4 Cosh=2dab3304 ",
    " CpuFusion=fa4bb841 CumSum=b459e0a3 DFT=3fe92695 DepthToSpace=39bb7923 ",
    " DequantizeLinear=d80997c8 Det=6f0e207e Div=33859704 Dropout=43f09ba4 ",
    " DynamicQuantizeLinear=c5cd0c10 Einsum=2d4a95e2 Elu=66610bfb Equal=1354503f Erf=dc2ddb8 ",
    " Exp=8302d830 Expand=5121ef05 EyeLike=c1eeda91 Flatten=3814c079 Floor=d99f1145 ",
    " Fusion=f4d93995 GRU=331cc83f Gather=ee3d782a GatherElements=3c0c0cfb GatherND=729cb8c0 ",
    " Gemm=1b00537b GlobalAveragePool=e244e577 GlobalLpPool=2721dfdc GlobalMaxPool=963448ee ",
    " Greater=bddd6b01 GreaterOrEqual=45204024 GridSample=2388a1af GroupNormalization=3a6b7559 ",
    " HammingWindow=45906954 HannWindow=12e68bba HardSigmoid=decc6b48 HardSwish=163b3f76 ",
    " Hardmax=c8b49922 HwOp=7e175a9f Identity=34e7b42f Input=a7ad587 ",
    " InstanceNormalization=d90eccd7 IsInf=e2973610 IsNaN=fec4fc06 KneronCast=187f1d11 ",
    " KneronChannelShuffle=3d30f82a KneronChannelSplit=bcb9b9f3 KneronDownSample=507db98c ",
    " KneronGeneralLut=acfd23c3 KneronGlobalMinPool=aad010ed KneronHardSwish=20a5c6cb ",
    " KneronInvsqrt=1217cc17 KneronL2Norm=c759ed26 KneronLog2=5abe3ac6 KneronLogExp=4ad0eef ",
    " KneronMaxRoiPool=92210834 KneronMinPool=541bd260 KneronPow2=5f37aa42 ",
    " KneronResize=46c2b72a KneronRoll=7df39d1 KneronScale=d1a8b8f8 ",
    " KneronSpaceToDepth=af5b68d6 KneronSquare=7d8c7ed5 KneronSwish=bf908a1c ",
    " KneronUpsampleZeroFill=dcf3172 LRN=96a908c7 LSTM=418a41eb LayerNormalization=abdc786f ",
    " LeakyRelu=6b5ddd5f Less=ef3db248 LessOrEqual=6974bffb Log=544ef5e1 LogSoftmax=9eebf4d9 ",
    " Loop=e1af9a23 LpNormalization=954d28b2 LpPool=6caca36f MatMul=e4d32349 ",
    " MatMulInteger=bf5d4de1 Max=65f2b319 MaxPool=d5a95bc7 MaxRoiPool=cfa13a8b ",
    " MaxUnpool=91299d80 Mean=c188a018 MeanVarianceNormalization=81c5f768 ",
    " MelWeightMatrix=c061218 Min=ab489313 Mish=a11bd758 Mod=fc7ebb13 Mul=32913561 ",
    " Multinomial=792bdd2a Mystery=2e9cabce Neg=72196025 NegativeLogLikelihoodLoss=b7df5b65 ",
    " NonMaxSuppression=21f9f35d NonZero=282160d2 None=7fecb3ab Nop=59ebc4f6 Not=59e07a7a ",
    " NpuFusion=f77c6476 OneHot=f7087f26 Or=a83b03e8 Output=9788718c PRelu=6c66cf3d ",
    " Pad=76f11a96 Pow=ec7a0c85 QLinearConv=ad5e0287 QLinearMatMul=d8458ff1 ",
    " QuantizeLinear=6ab14207 RandomNormal=cfb493f9 RandomNormalLike=ace72ace ",
    " RandomUniform=e4d745d6 RandomUniformLike=90e3f119 Range=f193f5de Reciprocal=3760550d ",
    " ReduceL1=66be90fc ReduceL2=66bdac19 ReduceLogSum=5149547a ReduceLogSumExp=2219a0c1 ",
    " ReduceMax=e7019d5b ReduceMean=c96d02e6 ReduceMin=3f06c021 ReduceProd=edb5ba92 ",
    " ReduceSum=88c94ae2 ReduceSumSquare=e52c2469 Relu=4452527 Reshape=f9185819 ",
    " Resize=709aa1b1 ReverseSequence=6675cd40 RoiAlign=1c64dc02 Round=7223320b STFT=6d991ecc ",
    " Scatter=dcc34265 ScatterElements=38fed198 ScatterND=9b3ad1d3 Selu=6b1bed1e ",
    " SequenceAt=20efe9e1 SequenceConstruct=c91fb029 SequenceEmpty=95eaae2d ",
    " SequenceErase=85ef3616 SequenceInsert=3a6428c9 SequenceLength=b38b9c8c Shape=b5101592 ",
    " Shrink=abb1f0e0 Sigmoid=a645bc23 Sign=8dbdd200 Sin=34abec81 Sinh=8cb52e93 Size=4647ae78 ",
    " Slice=a9530aa9 SliceHeader=7551ea80 SliceTail=9d4ca4c7 Softmax=523cc03d ",
    " SoftmaxCrossEntropyLoss=e6922d7b Softplus=ed60f5c1 Softsign=1833700c ",
    " SpaceToDepth=7d16bdd9 Split=c5285dbb Sqrt=d22185b Squeeze=2a3293eb Sub=8bbc5131 ",
    " Sum=8b4f4630 Tan=43aaf714 Tanh=4726de64 ThresholdedRelu=373ee1df Tile=7e3c7709 ",
    " TopK=63a42e65 Transpose=7df4bee8 Trilu=5c2c1d25 Unique=18c2c0a6 Unsqueeze=2e01ee06 ",
    " Upsample=8a1f6b1e Where=b210d084 Xor=66fc15fe Zero=0 ",
)


def operator_name(code: int) -> "str | None":
    """The operator with this code, or None."""
    for line in _CODES:
        end = line.find("=%x " % code)
        if end >= 0:
            return line[line.rfind(" ", 0, end) + 1 : end]
    return None


def operator_code(name: str) -> "int | None":
    """The code of the operator with this name, or None."""
    for line in _CODES:
        start = line.find(" " + name + "=")
        if start >= 0:
            start += len(name) + 2
            return int(line[start : line.find(" ", start)], 16)
    return None


def operator_names() -> "list[str]":
    """The name of every operator that has a code."""
    return [entry.split("=")[0] for line in _CODES for entry in line.split()]
