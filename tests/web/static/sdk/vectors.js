// Parses each case in the given file: split in two at every offset, and byte by byte.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { createParser } from "../../../../src/trioflux/web/static/sdk/client.js";

const cases = JSON.parse(readFileSync(process.argv[2], "utf8"));
for (const { name, input, input_hex, events } of cases) {
  const bytes = input_hex ? Buffer.from(input_hex, "hex") : Buffer.from(input);
  const splits = [Array.from(bytes, (byte) => Uint8Array.of(byte))];
  for (let offset = 0; offset <= bytes.length; offset += 1) {
    splits.push([
      bytes.subarray(0, offset),
      bytes.subarray(offset, offset),
      bytes.subarray(offset),
    ]);
  }
  for (const chunks of splits) assert.deepEqual(chunks.flatMap(createParser()), events, name);
}
console.log(cases.length);
