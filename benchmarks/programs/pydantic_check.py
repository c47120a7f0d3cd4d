"""rules/ad-impressions.yaml as a pydantic loop over a JSON Lines file: python pydantic_check.py FILE

It lets pydantic parse the JSON, which is its fastest mode, and omits the sampled warning on the browser.
"""

import json
import sys
from ipaddress import IPv4Address
from pathlib import Path
from typing import Literal, Self
from uuid import UUID

from pydantic import BaseModel, Field, ValidationError, model_validator

HOUR_MS = 3_600_000


class Device(BaseModel, strict=True):
    ip: IPv4Address | None = None


class Impression(BaseModel, strict=True):
    impression_id: UUID
    served_at: int
    price: float = Field(ge=0, le=100)
    floor: float | None = None
    publisher: str | None = Field(None, pattern="^[a-z0-9.-]+$")
    currency: Literal["USD", "EUR", "GBP"] | None = None
    device: Device | None = None

    @model_validator(mode="after")
    def validate_price_floor(self) -> Self:
        if self.floor is not None and self.price < self.floor:
            raise ValueError("the price is below the floor")
        return self


def main(path: Path) -> None:
    record_count, failed_count, timestamps_by_id = 0, 0, dict[int, int]()
    with path.open("rb") as file:
        for line in file:
            record_count += 1
            try:
                impression = Impression.model_validate_json(line)
            except ValidationError:
                failed_count += 1
                continue
            previous_timestamp_ms = timestamps_by_id.get(impression.impression_id.int)
            if previous_timestamp_ms is not None and abs(impression.served_at - previous_timestamp_ms) < HOUR_MS:
                failed_count += 1
            else:
                timestamps_by_id[impression.impression_id.int] = impression.served_at
    print(json.dumps({"records": record_count, "quarantined": failed_count}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
