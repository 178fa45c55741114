"""Rebuild a bundle so that it holds an export's plan, and verify that plan as the bundle's own is."""

import logging
from contextlib import closing
from dataclasses import replace

from trtbuild.builder.compiler.network import Network, outputs_of
from trtbuild.builder.compiler.plan import add_graph, compile_network
from trtbuild.builder.exports.export import INPUT, Export
from trtbuild.builder.graph import Graph, Profile
from trtbuild.builder.ops import OPS
from trtbuild.builder.passes.pipeline import as_layers
from trtbuild.builder.stages import Prepared, build_untuned
from trtbuild.core.bundle.files import SELF_CHECK, Bundle, describe_file
from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.core.errors import VerificationError, listed
from trtbuild.runtime.selfcheck.compare import Comparison, Outputs, describe_failure, failures, with_limits
from trtbuild.runtime.selfcheck.heads import with_selection
from trtbuild.runtime.selfcheck.probes import compare_probes, load_probes
from trtbuild.runtime.tensorrt.engine import Engine

_log = logging.getLogger("trtbuild.build")


def build_export(prepared: Prepared, export: Export) -> Bundle:
    """`prepared` is a bundle with `export.rebuild_options`. Its own plan is then the head plan, or a classifier's."""
    assert prepared.old is not None
    bundle, source = build_untuned(prepared)
    # People edit a manifest's names, and a rebuild would take them from the model again.
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"names": prepared.old.names}))
    if export.plan_in(bundle) is not None:
        return bundle
    _log.info("Building the plan for %s", export.runtime)
    manifest, tail = bundle.manifest, Graph(OPS)
    for y in manifest.outputs:
        tail.input(y.name, y.dtype, Profile(*y.profile))
    tail.outputs = export.tail(tail, manifest)
    tail = as_layers(tail, source.options.resolved(plugins="off"))
    with source.define(prepared.toolchain, head=manifest.plan_is_head) as net:
        _append(net, tail)
        plan = compile_network(net, {INPUT: manifest.inputs[0].profile}, prepared.toolchain)
    _log.info("Verifying the plan for %s", export.runtime)
    _verify(bundle, plan, tail, export, prepared._replace(source=source))
    files = manifest.files | {export.plan_file: describe_file(plan)}
    others = bundle._others | {export.plan_file: plan}
    return replace(bundle, manifest=manifest.model_copy(update={"files": files}), _others=others)


def _append(net: Network, tail: Graph) -> None:
    """Feed the network's outputs to `tail`, whose own take their place. That works whatever parsed the layers."""
    definition = net.definition
    ends = {y.name: y for y in map(definition.get_output, range(definition.num_outputs))}
    for y in ends.values():
        definition.unmark_output(y)
    for layer in map(definition.get_layer, range(definition.num_layers)):
        for y in outputs_of(layer):
            if y.name in (INPUT, *tail.outputs):
                y.name = f"{y.name} of the model"
    definition.get_input(0).name = INPUT
    net.tensors.update({x: ends[name] for name, x in tail.inputs.items()})
    add_graph(net, tail)


def _verify(bundle: Bundle, plan: bytes, tail: Graph, export: Export, prepared: Prepared) -> None:
    """The plan's answers replace those of the bundle's own, which supplies the inner tensors that it lacks."""
    (source, toolchain, samples, _), manifest = prepared, bundle.manifest
    assert toolchain.gpu is not None
    (image,), options = manifest.inputs, manifest.options
    arithmetic = toolchain.kit.arithmetic(options.precision, toolchain.gpu)
    under_test, dense = source.under_test(manifest, samples), Comparison(options, arithmetic)
    renamed = [image.model_copy(update={"name": INPUT})]
    outputs = [TensorInfo.of(*y) for y in tail.outputs.items()]
    with (
        closing(Engine(bundle.plan, toolchain.kit, toolchain.gpu, [image], manifest.outputs)) as own,
        closing(Engine(plan, toolchain.kit, toolchain.gpu, renamed, outputs)) as exported,
    ):
        if exported.tensor_names != [INPUT, *tail.outputs]:  # DeepStream finds them by position
            raise VerificationError(
                f"TensorRT reordered the plan's tensors, as {', '.join(exported.tensor_names)}."
            )

        def run(inputs: Outputs) -> Outputs:
            raw, made = own.infer(inputs), exported.infer({INPUT: inputs[image.name]})
            for pair in export.dense_pairs(manifest, made, raw):
                dense.add_tensor(*pair)
            served = with_selection(lambda _: raw, manifest)(inputs) if manifest.head else raw
            return {**served, **export.read(manifest, made)}

        batches = list(manifest.verification.batches)
        checks = (under_test.rect or under_test.verifier).compare(run, arithmetic, batches).checks
        if stored := bundle._others.get(SELF_CHECK):  # these have detections, even if the samples have none
            checks = checks + compare_probes(load_probes(stored), run, manifest, arithmetic, checks)
    # An 8-bit model's limits follow its own rounding noise.
    raised = {x.metric: x.limit for x in sorted(manifest.verification.checks, key=lambda x: x.limit)}
    limits = {(x.what, x.metric): raised.get(x.metric, 0) for x in dense.checks()}
    if failed := failures([*checks, *with_limits(dense.checks(), limits)]):
        heading = f"The plan for {export.runtime} disagrees with {under_test.reference}"
        raise VerificationError(listed(heading, map(describe_failure, failed)))
