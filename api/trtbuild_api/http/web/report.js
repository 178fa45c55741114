// What is known about an engine: its accuracy first, then how it was built and checked.

import { $, counted, element, fill, fillList, setText } from "./dom.js";
import { rephrased } from "./fields.js";

const METRICS = { map50_95: "mAP50-95", map50: "mAP50", top1: "top-1", top5: "top-5", miou: "mIoU" };

const rounded = (figure) => String(Number(figure.toPrecision(2)));
const signed = (change) => `${change < 0 ? "−" : "+"}${Math.abs(change).toFixed(3)}`;

export function scoreText({ metric, value }) {
  const [subject, measure] = metric.split(".");
  return `${value.toFixed(3)} ${subject.replaceAll("_", " ")} ${METRICS[measure] ?? measure}`;
}

// A figure is a headline and its detail.
function evaluationFigure({ score, filename }) {
  const runner = score.device === "cpu" ? "on the CPU, and not by the engine itself" : `by the engine on the ${score.ran_on}`;
  const skipped = score.skipped_count ? ` It skipped ${counted(score.skipped_count, "image")}.` : "";
  return [scoreText(score), `Scored on ${counted(score.images, "image")} of ${filename}, ${runner}.${skipped}`];
}

function comparisonFigure({ against_id: otherId, score: { comparison: { change, baseline, classes } } }) {
  const losses = classes.filter((each) => each.change < 0).slice(0, 3).map((each) => `${each.name} ${signed(each.change)}`);
  const worst = losses.length ? `The classes that lost most: ${losses.join(", ")}.` : "No class lost.";
  return [`${signed(change)} on the same data`, `Against ${otherId}, which scored ${baseline.toFixed(3)}. ${worst}`];
}

function quantizationFigure({ agreement, metric, share, held_out_images: images }, kind) {
  const amount = `${(100 * share).toFixed(1)}% of the multiply-adds are 8-bit.`;
  if (agreement == null) return ["Agreement with FP32 is unknown", `FP32 found nothing in the held-out images. ${amount}`];
  return [`${agreement.toFixed(3)} agreement with FP32`, `Simulated on ${counted(images, `held-out ${kind}`)} (${metric}). ${amount}`];
}

export function showReport({ manifest, evaluation, unloadable }) {
  const { task, options, inputs, verification, flavor, tensorrt_version, targets, quantization, self_check } = manifest;
  setText("unloadable", unloadable ? `This server cannot load this engine. ${unloadable} Rebuild it with trtbuild upgrade.` : "");
  const figures = [
    evaluation && evaluationFigure(evaluation),
    evaluation?.score.comparison && comparisonFigure(evaluation),
    quantization && quantizationFigure(quantization, task === "tensors" ? "sample" : "image"),
  ];
  fill($("accuracy"), figures.filter(Boolean), ([headline, detail]) => element("p", {}, element("strong", {}, headline), element("small", {}, detail)));
  const shapes = inputs.map(({ name, max_shape }) => `${name} up to ${max_shape.join("×")}`).join(", ");
  setText("engine-facts", `${task}, ${options.precision}, ${shapes}. Built with ${flavor} ${tensorrt_version} for ${targets.join(", ")}.`);

  setText("verdict", verification.status);
  $("verdict").className = `badge ${verification.status}`;
  const isInconclusive = verification.status === "inconclusive";
  const [doubt = "Nothing could be compared.", ...others] = verification.notes.toReversed().map(rephrased); // the reason comes last
  setText("doubt", isInconclusive ? doubt : "");
  fillList("doubt-notes", isInconclusive ? others : []);
  const later = self_check ? "It checks itself when it first loads on each kind of GPU." : "It keeps no answers to check itself against.";
  setText("engine-run", `The engine itself ${verification.engine_run ? `ran on the ${verification.ran_on}` : "was not run"} when it was built. ${later}`);
  const row = ({ what, metric, measured, limit }) =>
    element("tr", {}, ...[`${what}: ${metric}`, rounded(measured), rounded(limit)].map((cell) => element("td", {}, cell)));
  $("checks").hidden = !verification.checks.length;
  fill($("checks").tBodies[0], verification.checks, row);

  const batches = verification.batches.length ? `, at batch ${verification.batches.join(", ")}` : "";
  const notes = [
    verification.samples && `Checked with ${verification.samples} on ${verification.ran_on}${batches}.`,
    quantization?.sensitive_layers.length && `Left in FP16 for accuracy: ${quantization.sensitive_layers.join(", ")}.`,
    ...[isInconclusive ? [] : verification.notes, manifest.assumptions, manifest.notes, evaluation?.score.notes].flat(),
  ].filter(Boolean);
  fillList("notes", notes);
  setText("details-title", `${counted(verification.checks.length, "check")} and ${counted(notes.length, "note")}`);
}
