// Bundles the component on standard input into a page's script, with one version of the AI SDK.
import { readFileSync } from "node:fs";
import { build } from "esbuild";

const [version, outfile] = process.argv.slice(2);
const mount = `
  import { createRoot } from "react-dom/client";
  createRoot(document.querySelector("main")).render(<Chat id={location.search.slice(1)} />);
`;
await build({
  stdin: { contents: readFileSync(0, "utf8") + mount, loader: "jsx", resolveDir: process.cwd() },
  // Each React package keeps the release of `ai` that it pins.
  plugins: [
    {
      name: "version",
      setup(builder) {
        const packages = { ai: `ai${version}`, "@ai-sdk/react": `ai-react${version}` };
        builder.onResolve({ filter: /^(ai|@ai-sdk\/react)$/ }, ({ path, importer, kind, resolveDir }) =>
          importer.includes("node_modules") ? null : builder.resolve(packages[path], { kind, resolveDir }),
        );
      },
    },
  ],
  bundle: true,
  jsx: "automatic",
  outfile,
});
