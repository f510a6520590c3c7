"""The base class and the value types of the tables in a site or a job."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=1_000_000_000)]
Amount = Annotated[int, Meta(ge=0, le=1_000_000_000)]
Scalar = str | int | float | bool


class Table(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass
