// Asks a passopt server for pass sequences: clang -E file.c | node optimise.mjs HOST:PORT > file.o
import { readFileSync } from "node:fs";
import { buffer } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const [address = "127.0.0.1:50051"] = process.argv.slice(2);
const { PASSOPT_TLS_CA: authority, PASSOPT_TOKEN_FILE: tokenFile } = process.env;

const proto = fileURLToPath(new URL("../../proto/passopt/v1/sequence.proto", import.meta.url));
const definition = loader.loadSync(proto, { enums: String, longs: Number, defaults: true });
const { Sequence } = grpc.loadPackageDefinition(definition).passopt.v1;

const credentials = authority ? grpc.credentials.createSsl(readFileSync(authority)) : grpc.credentials.createInsecure();
const client = new Sequence(address, credentials, { "grpc.max_receive_message_length": -1, "grpc.enable_http_proxy": 0 });
const metadata = new grpc.Metadata();
if (authority && tokenFile) metadata.set("authorization", `Bearer ${readFileSync(tokenFile, "utf8").trim()}`);

const request = { data: await buffer(process.stdin), language: "LANGUAGE_C", effort: "EFFORT_FAST", includeObject: true };
try {
  for await (const { progress, result } of client.optimiseStream(request, metadata)) {
    if (progress) {
      console.error(`${progress.phase}: ${progress.tries} of ${progress.allowedTries} tries`);
    } else {
      for (const { name, passes } of result.functions) console.error(`${name}: ${passes}`);
      console.error(`${result.bytes} bytes against the baseline's ${result.baselineBytes}`);
      process.stdout.write(result.object);
    }
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
