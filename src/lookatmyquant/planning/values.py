"""What profiles and plans are made of: frozen values that survive a trip through JSON."""

import base64
import math
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, model_serializer

MAX_ARRAY_BYTES = 2**28

# Bounded so that sums over a whole model fit in int64.
Count = Annotated[int, Field(ge=0, le=2**48)]
Positive = Annotated[int, Field(ge=1, le=2**48)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __eq__(self, other: object) -> bool:
        """Arrays compare element by element, so compare what is stored."""
        return isinstance(other, type(self)) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


class Sparing(Value):
    """A value whose `optional` fields are written only if they are set."""

    optional: ClassVar[tuple[str, ...]]

    @model_serializer(mode="wrap")
    def _without_unset(self, serialize: Any) -> Any:
        return {key: value for key, value in serialize(self).items() if value or key not in self.optional}


class BaseId(Value):
    path: str
    fingerprint: str  # of its metadata and tensors


class ModelId(Sparing):
    optional = ("base",)

    name: str  # a Hugging Face id or a folder
    revision: str | None
    fingerprint: str  # of the model's content
    base: BaseId | None = None


class _Packed(Value):
    dtype: Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64))$")]
    shape: Annotated[list[Count], Field(max_length=8)]
    base64: str  # little-endian, row by row


def _pack(array: np.ndarray) -> dict[str, Any]:
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "base64": base64.b64encode(data).decode()}


def _unpack(value: object) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    packed = _Packed.model_validate(value)
    dtype = np.dtype(packed.dtype)
    size = math.prod(packed.shape) * dtype.itemsize
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"the array is larger than the limit of {MAX_ARRAY_BYTES // 2**20} MiB")
    data = base64.b64decode(packed.base64, validate=True)
    if len(data) != size:
        raise ValueError(f"the array's shape needs {size} bytes, but it holds {len(data)}")
    array = np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype).reshape(packed.shape)
    if not np.isfinite(array).all():
        raise ValueError("the array holds NaN or infinity")
    return array


# A numpy array of any numeric dtype, stored as its dtype, shape and base64.
Array = Annotated[np.ndarray, PlainValidator(_unpack), PlainSerializer(_pack)]
