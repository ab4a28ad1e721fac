"""The base class of every architecture's typed settings."""

from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from defectray.core.errors import InputError

type SettingValue = str | int | float | bool


class ModelSettings(BaseModel):
    """Each field's alias is its name in `model.json` and in `--set`.

    A field's default is the behavior of stored models that predate it. Defaults for new models are in the recipes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    @classmethod
    def from_record(cls, record: Mapping[str, object]) -> Self:
        """Validate stored or user-supplied values, converting text to each field's type."""
        try:
            return cls.model_validate(record)
        except ValidationError as error:
            detail = error.errors()[0]
        name = detail["loc"][0]
        if detail["type"] == "extra_forbidden":
            valid_names = ", ".join(str(field.alias) for field in cls.model_fields.values())
            raise InputError(f"The model has no setting '{name}'. Choose from: {valid_names}.")
        if detail["type"] == "missing":
            raise InputError(f"The model setting {name} is missing.")
        raise InputError(f"The setting {name} cannot be '{detail['input']}'. {detail['msg']}.")

    def to_record(self) -> dict[str, SettingValue]:
        return self.model_dump(by_alias=True)

    @property
    def member_count(self) -> int:
        """The number of networks whose outputs are averaged."""
        return 1
