"""A model under KDP2 firmware, as `Session` uses it."""

from collections.abc import Sequence

import numpy as np

from firmware_bridge import picture_codes
from firmware_bridge.loaded_models import (
    HALF_FLASHED,
    NOT_FLASHED,
    check_open,
    device_frames,
    device_result,
    wait_s,
)
from firmware_bridge.model_image import ModelImage
from firmware_bridge.usb.kdp2_client import Job, Kdp2Client
from kneron_mdl.core import kdp2
from kneron_mdl.core.errors import DeviceError, UnsupportedError
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.parser import Model, Nef
from kneron_mdl.runtime.providers import Buffer, DeviceResult, LoadedModel


class Kdp2Model(LoadedModel):
    """`source` is "flash" to load the stored copy, "send" to send one, or "auto".

    Only "send" replaces a loaded model that reads back as this file's, since that takes a reboot.
    """

    def __init__(self, client: Kdp2Client, nef: Nef, model: Model, source: str) -> None:
        self._client = client
        self._model = model
        self._closed = False
        if len(model.inputs) > kdp2.MAX_INPUTS:
            raise UnsupportedError(f"KDP2 firmware takes {kdp2.MAX_INPUTS} inputs at most")
        image = ModelImage.of(nef)
        image.check_device(client.connect().kn_number)
        self._load(image, source)
        client.prepare_queues(
            max(len(each.inputs) for each in nef.models),
            max(tensor.size for each in nef.models for tensor in each.inputs),
            max(each.segments["output"].size for each in nef.models),
            max(len(each.outputs) for each in nef.models),
        )

    def _load(self, image: ModelImage, source: str) -> None:
        client = self._client
        loaded = client.loaded_info()
        listed = image.is_listed(loaded)
        # The firmware takes the record first, so an upload that was cut looks like a whole one.
        if listed and source != "send" and image.first_wrong_in_memory(client.read_memory) is None:
            return
        # The same record fits the queues that there are, so it can also be sent without a reboot.
        if loaded is not None and (client.can_reboot or not listed or source == "flash"):
            client.reboot()
        if source != "flash":
            client.send_model(image)
        elif not client.load_flashed_model() or not image.is_listed(client.loaded_info()):
            raise DeviceError(NOT_FLASHED)
        elif image.first_wrong_in_memory(client.read_memory) is not None:
            raise DeviceError(HALF_FLASHED)

    def run_buffers(self, buffers: Sequence[Buffer], timeout: float | None = None) -> DeviceResult:
        number, model_id, count = self._client.next_number(), self._model.id, len(buffers)
        jobs = [
            (kdp2.data_job(number, model_id, len(data), index, count), data)
            for index, data in enumerate(map(bytes, buffers))
        ]
        return self._run(jobs, timeout)

    def run_pictures(
        self, pictures: Sequence[np.ndarray], options: Preprocessing, timeout: float | None = None
    ) -> DeviceResult | None:
        frames = device_frames(pictures, self._model, options)
        if frames is None or (options.crop and len(frames) > 1):
            return None
        number, crops = self._client.next_number(), (options.crop,) if options.crop else ()
        jobs = []
        for index, frame in enumerate(frames):
            data, settings = bytes(frame.data), picture_codes.kdp2_settings(frame, options)
            header = kdp2.image_job(
                number, self._model.id, len(data), settings, crops, index, len(frames)
            )
            jobs.append((header, data))
        return None if self._client.why_refused(jobs) else self._run(jobs, timeout)

    def _run(self, jobs: Sequence[Job], timeout: float | None) -> DeviceResult:
        check_open(self._closed)
        return device_result(self._client.infer(jobs, wait_s(timeout)), self._model)

    def close(self) -> None:
        self._closed = True
        self._client.link.close()
