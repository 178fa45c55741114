"""Change an input's name, batch or form."""

from collections.abc import Collection

from trtbuild.builder.graph import Graph, Node, Profile, Value, prune, rewrite


def as_one_image(graph: Graph) -> Graph:
    """Name the input `images`, and give it a batch of one."""
    return rewrite(graph, input_rule=lambda g, old: g.input("images", old.dtype, (1, *old.profile.opt[1:])))


def rebatch(graph: Graph, names: Collection[str], batch: tuple[int, int, int]) -> Graph:
    def new_input(g: Graph, old: Value) -> Value:
        shapes = ((size, *shape[1:]) for size, shape in zip(batch, old.profile, strict=True))
        return g.input(old.name, old.dtype, Profile(*shapes) if old.name in names else old.profile)

    return rewrite(graph, input_rule=new_input)


def accept_bytes(graph: Graph, *, bgr: bool) -> Graph:
    """Take uint8 NHWC. The 1/255 and the colour order go into the first convolution's weights."""
    (image,) = graph.inputs.values()
    readers = [node for node in graph.nodes if image in node.inputs]
    foldable = all(node.op == "conv" and node.attrs.get("groups", 1) == 1 for node in readers)

    def new_input(g: Graph, old: Value) -> Value:
        pixels = g.input(old.name, "uint8", Profile(*((n, h, w, c) for n, c, h, w in old.profile)))
        x = g.transpose(g.cast(pixels, "float32"), 0, 3, 1, 2)
        if foldable:
            return x
        return g.mul(g.slice(x, axis=1, start=2, size=3, step=-1) if bgr else x, 1 / 255)

    def absorb(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if not foldable or node not in readers:
            return None
        x, weight, *bias = inputs
        scaled = weight.array[:, :: -1 if bgr else 1] / 255
        return [g.op("conv", x, g.constant(scaled, weight.dtype, weight.name), *bias, **node.attrs)]

    return prune(rewrite(graph, absorb, new_input))
