"""What all settings share: they are frozen, and a misspelt key is an error that suggests one."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator


def _distinct[T](values: tuple[T, ...]) -> tuple[T, ...]:
    if not values:
        raise ValueError("give at least one value")
    return tuple(dict.fromkeys(values))


OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
type Choices[T] = Annotated[tuple[T, ...], OneOrMany, AfterValidator(_distinct)]
"""The values that a search tries: a list, or one value alone."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest known one, or else all of them."""
    choices = sorted(known)
    close = get_close_matches(word.lower(), choices, n=1)
    return f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(choices)}"


def fill_defaults(
    stored: dict[str, Any], current: dict[str, Any], settings: BaseModel
) -> dict[str, Any]:
    """Add to `stored` each key of `current` that it predates, if `settings` has the default there.

    `current` is a JSON dump of `settings`, from which keys may be excluded.
    """
    filled, non_default = dict(stored), settings.model_dump(exclude_defaults=True)
    for key, value in settings:
        if key not in current:
            continue
        if isinstance(value, BaseModel) and isinstance(stored.get(key), dict):
            filled[key] = fill_defaults(stored[key], current[key], value)
        elif key not in stored and key not in non_default:
            filled[key] = current[key]
    return filled


def _takes_none(annotation: Any) -> bool:
    return type(None) in get_args(annotation)


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            unknown = [
                f"unknown key '{key}'; {suggestion(str(key), cls.model_fields)}"
                for key in data
                if key not in cls.model_fields
            ]
            if unknown:
                raise ValueError("\n".join(unknown))
            # A key with nothing after it, as when all its lines are commented out, is not given.
            fields = cls.model_fields
            return {
                key: value
                for key, value in data.items()
                if value is not None or _takes_none(fields[key].annotation)
            }
        return data
