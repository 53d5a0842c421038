"""Slot tables of a NEF, in the notation of `flatbuffer`. Checked on real files."""

TABLES = (
    "NEFContent magic:I=19840308 header:NEFHeader model_info:[ModelInfo model_bin:ModelBin",
    "NEFHeader platform:s target:i crc:I kn_number:I encryption_mode:i compiler_version:s "
    "toolchain_version:s schema_version:SchemaVersion uuid:I solution_id:s solution_tag:s",
    "SchemaVersion major_num:I minor_num:I revision_num:I",
    "ModelInfo name:s id:i version:s",
    "ModelBin fw_info:[B all_models:[B",
)


def target_id(stored: int, major: int, minor: int, revision: int) -> int:
    """The chip's `target_id`, from the header's `target` and schema version."""
    # Three separate tests and not a version comparison, as in the vendor's reader.
    return stored if major >= 2 and minor >= 2 and revision >= 1 else stored + 1
