"""Decodes a `multipart/form-data` body, as clients upload a file with its options."""

from typing import NamedTuple

from dyn_cli.core.errors import InvalidRequest

_MAX_PARTS = 64


class Form(NamedTuple):
    """The parts of a form by name. A repeated field has its different values, joined by commas."""

    fields: dict[str, str]
    files: dict[str, bytes]


def decode_form(body: bytes, content_type: str) -> Form:
    """Return the form's fields and files, or raise `InvalidRequest`."""
    from python_multipart.multipart import Field, File, FormParser, parse_options_header

    media_type, options = parse_options_header(content_type)
    if media_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequest(
            "This route takes multipart/form-data, as curl sends with -F file=@speech.mp3."
        )
    form, num_parts = Form({}, {}), 0

    def add_part(part: Field | File) -> None:
        nonlocal num_parts
        num_parts += 1
        if num_parts > _MAX_PARTS:
            raise InvalidRequest(f"The form has over {_MAX_PARTS} parts.")
        name = (part.field_name or b"").decode()
        if isinstance(part, Field):
            value = (part.value or b"").decode()
            earlier = form.fields.get(name, value)
            form.fields[name] = value if value == earlier else f"{earlier},{value}"
        else:
            part.file_object.seek(0)
            form.files[name] = part.file_object.read()

    try:
        parser = FormParser(
            "multipart/form-data",
            add_part,
            add_part,
            boundary=options[b"boundary"],
            config={"MAX_MEMORY_FILE_SIZE": len(body) + 1},
        )
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise InvalidRequest(f"The request body is not a valid form: {error}") from error
    return form
