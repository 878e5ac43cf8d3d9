"""Lists everything that programs outside dyn can depend on, one item per line.

`public_surface.txt` records those lines, and may only grow. To add new items to it, run:

    python -m tests.compatibility.surface
"""

import dataclasses
import inspect
import re
from pathlib import Path

import msgspec
import typer
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from dyn_cli import api
from dyn_cli.cli.main import app
from dyn_cli.config.options import OPTIONS
from dyn_cli.etcd.registrations import WorkerRegistration
from dyn_cli.ipc.admin import AdminReply, AdminRequest
from dyn_cli.ipc.link import ToFrontend, ToWorker
from dyn_cli.ipc.status import ServerStatus
from tests.support.models import model_dir
from tests.support.server import Server, wait_until

RECORD = Path(__file__).with_name("public_surface.txt")


def read_record():
    return set(RECORD.read_text().splitlines())


def list_surface():
    return {*list_python_api(), *list_command_line(), *list_messages(), *list_http_api()}


def list_python_api():
    for name in api.__all__:
        value = getattr(api, name)
        yield f"python {name}"
        if inspect.isfunction(value):
            yield from list_parameters(name, value)
        elif inspect.isclass(value):
            yield from list_class(name, value)


def list_class(name, cls):
    if issubclass(cls, msgspec.Struct):
        yield f"python {name} is a msgspec struct"
        yield from list_parameters(name, cls)
    elif dataclasses.is_dataclass(cls) or not getattr(cls, "_is_protocol", False):
        yield from list_parameters(name, cls.__init__)
    members = {
        member: value
        for member, value in vars(cls).items()
        if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property))
    }
    if getattr(cls, "_is_protocol", False):
        # All on one line, so that a new required member, which would break plug-ins, removes it.
        yield f"python {name} requires {' '.join(sorted(members))}"
    for member, value in members.items():
        yield f"python {name}.{member}"
        if inspect.isfunction(value):
            yield from list_parameters(f"{name}.{member}", value)


def list_parameters(name, function):
    parameters = inspect.signature(function).parameters if is_python_code(function) else {}
    required = []
    for position, parameter in enumerate(p for p in parameters.values() if p.name != "self"):
        yield f"python {name} takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"python {name} takes {parameter.name} at position {position}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
    yield f"python {name} needs ({', '.join(sorted(required))})"


def is_python_code(function):
    return inspect.isfunction(function) or inspect.isclass(function)


def list_command_line():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                if flag.startswith("-"):
                    yield f"flag {name} {flag}"
        # The commands that pass flags on to an engine list their own only in their help.
        full_help = CliRunner().invoke(app, [name, "--help-all"]).stdout
        for flag in re.findall(r"^  (--[\w-]+)(?: [A-Z]\S*)?(?:  |$)", full_help, re.M):
            yield f"flag {name} {flag}"
    for option in OPTIONS.values():
        yield f"environment {option.env_var}"
        for key in (option.name, *option.aliases):
            yield f"key {key}"


def list_messages():
    """List the body of /dyn/status, and what processes of different releases send each other."""
    types = {
        "status": ServerStatus,
        "link": ToWorker | ToFrontend,
        "admin": AdminRequest | AdminReply,
        "etcd": WorkerRegistration,
    }
    for name, message_type in types.items():
        yield from list_fields(f"{name} ", msgspec.inspect.type_info(message_type))


def list_fields(path, info):
    if isinstance(info, msgspec.inspect.StructType):
        path += f"<{info.tag}>" if info.tag else ""
        yield path.strip()
        for position, field in enumerate(info.fields):
            child = f"{path}.{position if info.array_like else field.encode_name}"
            yield child
            yield from list_fields(child, field.type)
    elif isinstance(info, msgspec.inspect.LiteralType):
        yield from (f"{path} = {value}" for value in info.values)
    else:
        for inner in getattr(info, "types", ()):
            yield from list_fields(path, inner)
        for attribute in ("item_type", "value_type"):
            if hasattr(info, attribute):
                yield from list_fields(path, getattr(info, attribute))


def list_http_api():
    flags = ("--backend", "sim", "--step-ms", 0, "--dyn-kv-host-blocks", 8)
    with Server(model_dir(), *flags, "--enable-tokenizer-info-endpoint") as server:
        # Some metrics appear only once there is speculative decoding or a KV tier to report on.
        server.ready().chat(dyn={"sim": {"reply": "one two three four", "tokens_per_step": 4}})
        wait_until(lambda: all(map(server.workers()[0]["ranks"][0].get, ("speculation", "tiers"))))
        yield from (f"header {name}" for name in server.chat().headers if name.startswith("x-"))
        # The error for an unknown route lists the known ones.
        message = server.http.get("/unknown").json()["error"]["message"]
        for path in set(re.findall(r"(?:GET|POST) (/[\w/{}]+(?:\.json)?)", message)) - {"/unknown"}:
            for method in server.http.put(path).headers["allow"].split(", "):
                yield f"route {method} {path}"
        for family in text_string_to_metric_families(server.http.get("/metrics").text):
            if family.name.startswith("dyn_"):
                yield f"metric {family.name} is a {family.type}"
                labels = {label for sample in family.samples for label in sample.labels}
                yield from (f"metric {family.name} has the label {label}" for label in labels)


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(read_record() | list_surface())))
