// Runs a file from `cascade-hqp export --layout yolo` on WebGPU, or on WebAssembly where there is no GPU.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs";

/** Loads `model.onnx` and `model.json` from the URL `directory`. */
export async function loadModel(directory) {
  const response = await fetch(`${directory}/model.json`);
  if (!response.ok) throw new Error(`${response.url} returned status ${response.status}.`);
  const metadata = await response.json();
  if (metadata.layout !== "yolo") throw new Error("Export the model with --layout yolo.");
  const provider = (await navigator.gpu?.requestAdapter()) ? "webgpu" : "wasm";
  const session = await ort.InferenceSession.create(`${directory}/model.onnx`, { executionProviders: [provider] });
  return { session, metadata, provider };
}

/** Returns `{name, score, box}` for each object in an ImageBitmap, best first. `box` is pixel xyxy. */
export async function detectObjects({ session, metadata }, image) {
  const scale = metadata.image_size / Math.max(image.width, image.height);
  const { output0 } = await session.run({ images: createInput(image, scale, metadata.image_size) });
  const candidates = decodeOutput(output0, scale, metadata);
  return applyNms(candidates, metadata.nms_threshold);
}

function createInput(image, scale, size) {
  const context = new OffscreenCanvas(size, size).getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, image.width * scale, image.height * scale);
  const rgba = context.getImageData(0, 0, size, size).data;
  const pixelCount = size * size;
  const planes = new Float32Array(3 * pixelCount);
  for (let channel = 0; channel < 3; channel++) {
    for (let pixel = 0; pixel < pixelCount; pixel++) {
      planes[channel * pixelCount + pixel] = rgba[4 * pixel + channel] / 255;
    }
  }
  return new ort.Tensor("float32", planes, [1, 3, size, size]);
}

function decodeOutput({ data, dims }, scale, metadata) {
  const anchorCount = dims[2];
  const candidates = [];
  for (let anchor = 0; anchor < anchorCount; anchor++) {
    const getValue = (row) => data[row * anchorCount + anchor];
    const scores = metadata.class_names.map((_, label) => getValue(4 + label));
    const score = Math.max(...scores);
    if (score < metadata.score_threshold) continue;
    const [x, y, width, height] = [0, 1, 2, 3].map((row) => getValue(row) / scale);
    const box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2];
    candidates.push({ name: metadata.class_names[scores.indexOf(score)], score, box });
  }
  return candidates;
}

function applyNms(candidates, iouThreshold) {
  const detections = [];
  for (const candidate of candidates.toSorted((first, second) => second.score - first.score)) {
    const isDuplicate = detections.some(
      ({ name, box }) => name === candidate.name && computeIou(box, candidate.box) > iouThreshold,
    );
    if (!isDuplicate) detections.push(candidate);
  }
  return detections;
}

function computeIou(first, second) {
  const computeArea = ([left, top, right, bottom]) => Math.max(right - left, 0) * Math.max(bottom - top, 0);
  const overlap = first.map((edge, index) => (index < 2 ? Math.max : Math.min)(edge, second[index]));
  const intersection = computeArea(overlap);
  return intersection / (computeArea(first) + computeArea(second) - intersection);
}
