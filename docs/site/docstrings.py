"""A Griffe extension that fits the package's docstrings to the site."""

import re

import griffe


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:  # Markdown would take the `>>>` of an example for quotes.
            fenced = re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)
            obj.docstring.value = fenced
        elif obj.is_attribute and obj.parent and obj.parent.is_module:
            obj.docstring = griffe.Docstring("A constant or a type.")  # Or it would be left out.

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        """A method's function has its file's name, and hides that module as it does in Python."""
        for name, member in list(pkg.members.items()):
            if not member.is_alias and member.is_module:
                self.on_package(pkg=member)
                if name in (pkg.exports or ()) and name in member.members:
                    pkg.members[name] = member.members[name]
