// Runs the model in a folder on each input in it, and writes the outputs and the median seconds of a run beside them.
const fs = require("fs");
const tf = require("@tensorflow/tfjs-core");
require("@tensorflow/tfjs-backend-cpu");
const { loadGraphModelSync } = require("@tensorflow/tfjs-converter");

const [folder, rounds] = process.argv.slice(2);
const read = (name) => fs.readFileSync(`${folder}/${name}`);
const { model: described, inputs, output } = JSON.parse(read("job.json"));
const weights = new Uint8Array(read("weights.bin")).buffer;
const model = loadGraphModelSync([described, weights]);
const tensors = Object.fromEntries(Object.entries(inputs).map(([name, x]) => [name, tf.tensor(x.values, x.shape, x.dtype)]));

const times = [];
let result;
for (let round = 0; round < Number(rounds); round++) {
  const start = performance.now();
  result = model.execute(tensors, output).arraySync();
  times.push((performance.now() - start) / 1000);
}
times.sort((a, b) => a - b);
fs.writeFileSync(`${folder}/result.json`, JSON.stringify({ result, seconds: times[times.length >> 1] }));
