// With `nearkin serve` running:  npm install && node client.js [HOST:PORT]
import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const definition = protoLoader.loadSync("nearkin/v1/service.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  longs: String, // a Number would round ids above 2^53
  enums: String,
});
const { NearkinService } = grpc.loadPackageDefinition(definition).nearkin.v1;
const client = new NearkinService(
  process.argv[2] ?? "localhost:7464",
  grpc.credentials.createInsecure(),
);

const call = (method, request) =>
  promisify(client[method]).call(client, request, { deadline: Date.now() + 10_000 });

const collection = "drinks";
await call("CreateCollection", { name: collection, settings: { dim: 2 }, existOk: true });
await call("Upsert", {
  collection,
  requestId: randomUUID(), // send the same one with a retry
  rows: {
    ids: { strings: ["a", "b", "c"] },
    vectors: { values: [1, 1, 1, 2, 5, 5], dim: 2 },
    labels: { strings: ["tea", "tea", "coffee"] },
    metadata: { price: { floats: [4, 9, 3] } },
  },
});

const { neighbors } = await call("Search", {
  collection,
  queries: { values: [2, 2] },
  k: 2,
  where: { test: { field: "price", operator: "OPERATOR_LT", values: { floats: [5] } } },
});
console.log("nearest:", neighbors.ids.strings.join(), neighbors.distances.floats);

// Packed queries are faster, and are answered with packed numbers.
const packed = Buffer.from(new Float32Array([4, 4]).buffer);
const vote = await call("Classify", { collection, queries: { packed, rows: 1, dim: 2 }, k: 1 });
console.log("label:", vote.labels.strings[0], vote.confidence.packed.readDoubleLE(0));
client.close();
