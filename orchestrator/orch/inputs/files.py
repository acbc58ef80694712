"""Reading a file that the user names."""

from orch.model.text import InputError, decode, size


def read_text(path: str, what: str, limit: int) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}: cannot read the {what}: {getattr(error, 'strerror', error)}; check the path"
        ) from None
    if len(data) > limit:
        raise InputError(f"{path}: too large for a {what}, whose limit is {size(limit)}; is it the right file?")
    return decode(data, path)
