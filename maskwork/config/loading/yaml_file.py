"""Reading a YAML file of settings, with errors that name the line."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from maskwork.errors import UserError
from maskwork.files import read_text

MAX_BYTES = 2**20
MAX_VALUES = 100_000  # after anchors are expanded


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, for each setting to convert by its own type: YAML's guesses mangle 5e-4, 010 and no."""

    yaml_implicit_resolvers = {  # noqa: RUF012 - PyYAML's own attribute
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _check_tree(root: yaml.Node, path: Path) -> None:
    waiting, budget = [root], MAX_VALUES
    while waiting:
        node = waiting.pop()
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in children:
                if not isinstance(key, yaml.ScalarNode):
                    raise UserError(f"{path}, line {key.start_mark.line + 1}: a setting's name must be plain text.")
                if key.value in seen and key.value != "<<":
                    raise UserError(f"{path}, line {key.start_mark.line + 1}: {key.value} is set twice. Remove one.")
                seen.add(key.value)
            children = [value for _, value in children]
        budget -= len(children)
        if budget < 0:
            raise UserError(f"{path} expands to more than the limit of {MAX_VALUES:,} values.")
        waiting += children


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            raise UserError(f"{path} holds no settings.")
        _check_tree(root, path)
        values = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Put Windows paths in single quotes." if "double-quoted" in (error.context or "") else ""
        hint += " Use spaces, not tabs." if "'\\t'" in (error.problem or "") else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.{hint}") from None
    except UserError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines of the form `name: value`.")
    return {str(key): value for key, value in values.items()}
