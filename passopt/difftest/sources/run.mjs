// Runs a module that has our runtime: node run.mjs MODULE [ARGUMENT]
import { readFileSync, writeSync } from "node:fs";

const [WRITE, EXIT] = [1, 2];
const [file, ...words] = process.argv.slice(2);
const paths = new Set();
let path = [];

const env = {
  system_call(first, second, third, number) {
    if (number === WRITE) writeSync(first, new Uint8Array(exports.memory.buffer, second, third));
    if (number === EXIT) {
      writeSync(2, `static memory: ${exports.__data_end.value - exports.__global_base.value}\n`);
      process.exit(first & 255);
    }
  },
  branch_on: (condition) => (path.push(condition), condition),
  secret_begins: () => (path = []),
  secret_ends: () => paths.add(path.join()),
  all_secrets_tried: () => (writeSync(2, `paths: ${paths.size}\n`), paths.clear()),
};
const { exports } = new WebAssembly.Instance(new WebAssembly.Module(readFileSync(file)), { env });
exports.start(1 + words.length);
