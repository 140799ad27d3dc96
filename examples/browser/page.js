import { detectObjects, loadModel } from "./detector.js";

const input = document.querySelector("input");
const status = document.querySelector("[role=status]");
addEventListener("error", (event) => (status.textContent = event.message));
addEventListener("unhandledrejection", (event) => (status.textContent = event.reason.message));

const model = await loadModel("model");
status.textContent = `Ready, on ${model.provider}.`;
input.disabled = false;
input.addEventListener("change", async () => {
  if (!input.files.length) return;
  const image = await createImageBitmap(input.files[0]);
  const detections = await detectObjects(model, image);
  drawDetections(image, detections);
  document.querySelector("ol").replaceChildren(...detections.map(createListItem));
  status.textContent = `Objects: ${detections.length}`;
});

function drawDetections(image, detections) {
  const canvas = document.querySelector("canvas");
  canvas.width = image.width;
  canvas.height = image.height;
  const context = canvas.getContext("2d");
  context.drawImage(image, 0, 0);
  context.strokeStyle = "magenta";
  context.lineWidth = Math.max(image.width / 300, 1);
  for (const { box } of detections) {
    const [left, top, right, bottom] = box;
    context.strokeRect(left, top, right - left, bottom - top);
  }
}

function createListItem({ name, score, box }) {
  const item = document.createElement("li");
  item.textContent = `${name} ${score.toFixed(3)} [${box.map(Math.round).join(", ")}]`;
  return item;
}
