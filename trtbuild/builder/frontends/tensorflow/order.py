"""Which nodes the outputs need, in dependency order."""

import difflib
from collections.abc import Collection, Mapping, Sequence

from trtbuild.builder.frontends.tensorflow.graphdef import NodeDef, Port
from trtbuild.core.errors import InputError

_NEVER_OUTPUTS = ("Assert", "Const", "NoOp", "Placeholder", "PlaceholderWithDefault")


def named_ports(nodes: Mapping[str, NodeDef], names: Sequence[str], option: str) -> list[Port]:
    ports = [Port.parse(name) for name in names]
    for port in ports:
        if port.node not in nodes:
            close = difflib.get_close_matches(port.node[:200], nodes, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(f"{option}: the graph has no node {port.node[:200]!r}.{hint}")
    if len(set(ports)) < len(ports):
        raise InputError(f"{option} names a tensor twice: x and x:0 are the same.")
    return ports


def loose_ends(nodes: Mapping[str, NodeDef]) -> list[Port]:
    """The nodes that nothing reads or waits for."""
    used = {port.node for node in nodes.values() for port in node.inputs}
    used.update(name for node in nodes.values() for name in node.waits_for)
    # A custom gradient, such as swish's, leaves an unread Identity beside an IdentityN.
    wrapped = {port for node in nodes.values() if node.op == "IdentityN" for port in node.inputs}
    used.update(name for name, node in nodes.items() if node.op == "Identity" and wrapped & set(node.inputs))
    ends = [Port(name) for name, node in nodes.items() if name not in used and node.op not in _NEVER_OUTPUTS]
    if not ends:
        in_order(nodes, list(map(Port, nodes)), ())  # a cycle is the likely cause
        raise InputError("The graph has no node that looks like an output. Name one in outputs.")
    return ends


def in_order(nodes: Mapping[str, NodeDef], outputs: Sequence[Port], fed: Collection[Port]) -> list[NodeDef]:
    """Depth first, with a stack of its own: graphs are deeper than Python's. Control edges carry no data."""
    done: dict[str, NodeDef] = {}
    path = {"": iter(outputs)}
    while path:
        reader = next(reversed(path))
        port = next(path[reader], None)
        if port is None:
            path.popitem()
            if reader:
                done[reader] = nodes[reader]
        elif port.node not in nodes:
            raise InputError(
                f"{reader!r} reads {port.node[:200]!r}, which is not in the graph: the file is truncated or "
                "damaged. Copy or freeze it again."
            )
        elif port in fed or port.node in done:
            continue
        elif port.node in path:
            cycle = list(path)[list(path).index(port.node) :]
            shown = " <- ".join([*cycle[:8], *["..."] * (len(cycle) > 8), port.node])
            raise InputError(
                f"The graph has a cycle: {shown}. Loops are not supported: unroll it, or choose a part "
                "without it by inputs and outputs."
            )
        else:
            path[port.node] = iter(nodes[port.node].inputs)
    return list(done.values())
