"""On the PYTHONPATH, this makes every process log its S3 requests, and delay each as a far store would.

It hooks the client beneath s3fs, and so counts alike for any release of mixprep.
"""

import asyncio
import os

from aiobotocore.client import AioBaseClient

_LOG, _DELAY = os.environ["REQUEST_LOG"], float(os.environ["REQUEST_DELAY"])
_call = AioBaseClient._make_api_call


async def _counted(client, operation, parameters):
    await asyncio.sleep(_DELAY)
    read, written = 0, len(parameters.get("Body", b""))
    try:
        response = await _call(client, operation, parameters)
        read = response["ContentLength"] if operation == "GetObject" else 0
        return response
    finally:
        # The lock is renewed by the clock, whatever the work.
        name = (
            "lock"
            if "/.mixprep-partial/lock" in parameters.get("Key", parameters.get("Prefix", ""))
            else operation
        )
        with open(_LOG, "a") as log:  # noqa: PTH123
            log.write(f"{os.getpid()} {name} {read} {written}\n")


AioBaseClient._make_api_call = _counted
