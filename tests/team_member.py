"""One of the processes of test_team.py. It trains by each method, and prints a digest of its own copy of the scene."""

import json
import sys
import zlib

import rayloom
from rayloom.api.models import METHODS

captures = json.loads(sys.argv[1])
for method in METHODS:
    settings = {"batch": 2**9 if method == "lfn" else 2**12} | ({"members": 2} if method == "pixelnerf" else {})
    capture = rayloom.load_capture(captures.get(method, captures["ngp"])).downscaled(2)
    steps = 220 if method == "plenoxels" else 24  # enough for it to prune
    tensors = rayloom.train(
        capture, method=method, steps=steps, settings=settings, device="cpu", distributed=True
    ).tensors()
    digests = {name: zlib.crc32(tensor.numpy().tobytes()) for name, tensor in tensors.items()}
    for name in ("pictures", "features") if method == "pixelnerf" else ():  # each shows a capture of its own
        del digests[name]
    print(json.dumps([method, digests]), flush=True)
