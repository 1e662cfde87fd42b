// Acts with an exported policy whose observation is one float32 Box, such as CartPole's.
//   npm install onnxruntime-web
//   node act.mjs runs/a/export.onnx '[[0, 0, 0.1, 0], [0, 0, -0.1, 0]]'
import { readFile } from "node:fs/promises";
import * as ort from "onnxruntime-web";

const [file, text] = process.argv.slice(2);
const rows = JSON.parse(text);
const session = await ort.InferenceSession.create(await readFile(file));
const obs = new ort.Tensor("float32", rows.flat(), [rows.length, rows[0].length]);
const { action } = await session.run({ obs });
console.log(Array.from(action.data, Number)); // an int64 arrives as a BigInt
