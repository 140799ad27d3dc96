// The Finish dialog's long jobs (training a model, labelling a video) and the table of their results.

import { buildUrl, postJson, sendRequest } from "./api.js";
import {
  createElement,
  formatNumber,
  formatPercent,
  getElement,
  renderChildren,
  setEnabled,
  setText,
} from "./dom.js";
import { bindAction } from "./finish-actions.js";
import { showError, showToast } from "./notifications.js";
import { addRenderer, state } from "./state.js";

const JOB_NAMES = { full: "Full model", nano: "Nano model", video: "Video" };

let statusAtJobStart = null;

export function describeJob({ kind, stage, completed, total }) {
  return `${JOB_NAMES[kind]}: ${stage}${total ? ` (${formatPercent(completed / total)})` : ""}`;
}

function createDownloadLink(result, [label, file]) {
  const href = buildUrl(`exports/${encodeURIComponent(result.name)}`, { file });
  const attributes = { "aria-label": `${label} of ${result.name}`, "data-focus-key": href };
  return createElement("a", { href, download: "", attributes }, label);
}

function createResultRow(result) {
  const { ap50, size_bytes: sizeBytes, seconds_per_image: seconds } = result;
  const missingScore = result.kind === "video" ? "" : "None";
  const createCell = (...children) => createElement("td", {}, ...children);
  return createElement(
    "tr",
    {},
    createElement("th", { scope: "row" }, result.name),
    createCell(formatNumber(result.image_count)),
    createElement("td", { title: result.score_note ?? "" }, ap50 === null ? missingScore : formatPercent(ap50)),
    createCell(sizeBytes !== null && `${(sizeBytes / 1e6).toFixed(1)} MB`),
    createCell(seconds !== null && `${formatNumber(Math.ceil(1000 * seconds))} ms`),
    createCell(Object.entries(result.files).map((entry) => createDownloadLink(result, entry))),
  );
}

function renderProgress(job) {
  const panel = getElement("job");
  if (!job && panel.contains(document.activeElement)) document.querySelector("[data-preset]").focus();
  panel.hidden = !job;
  if (!job) return;
  setText(getElement("job-text"), `${describeJob(job)}. You can close this and go on labelling.`);
  const progressBar = getElement("job-progress");
  if (job.total) Object.assign(progressBar, { max: job.total, value: job.completed });
  else progressBar.removeAttribute("value");
}

export function renderJobs() {
  const { job, job_error: jobError, exports, videos, trainable } = state.status;
  getElement("video-row").hidden = !videos.length;
  setText(
    getElement("video-text"),
    `Your boxes, and the model's from ${formatPercent(state.confidence)} confidence up, as JSON lines and drawn on a copy.`,
  );
  for (const button of document.querySelectorAll("[data-job]")) {
    setEnabled(button, trainable && !job && !state.isActionRunning);
  }
  renderProgress(job);
  const latest = exports.at(-1);
  const exportError = latest?.export_error &&
    `${latest.name} has a checkpoint, but an export failed. ${latest.export_error}`;
  setText(getElement("job-error"), jobError ?? exportError ?? "");
  getElement("exports").hidden = !exports.length;
  renderChildren(getElement("export-rows"), exports, () => exports.map(createResultRow));
}

/** Report the end of a job that the closed dialog cannot show. */
function announceJobEnd() {
  const { status } = state;
  const endedJob = !status.job && statusAtJobStart?.job;
  const hasNewResult = status.exports.length > statusAtJobStart?.exports.length;
  if (!status.job) statusAtJobStart = null;
  else if (!statusAtJobStart) statusAtJobStart = status;
  if (!endedJob || getElement("finish").open) return;
  if (status.job_error) showError(`${JOB_NAMES[endedJob.kind]}: ${status.job_error}`);
  else if (hasNewResult) showToast(`${JOB_NAMES[endedJob.kind]}: done. Press E to download.`);
}

for (const button of document.querySelectorAll("[data-preset]")) {
  bindAction(button, () => postJson("jobs/training", { preset: button.dataset.preset }));
}
bindAction(getElement("label-video"), () => postJson("jobs/video", { confidence: state.confidence }));
bindAction(getElement("cancel-job"), () => sendRequest("DELETE", "jobs"));
addRenderer(announceJobEnd);
