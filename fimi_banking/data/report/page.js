"use strict";
// A link to "#run-base" opens that run's viewer, which is stored below as gzip in base64.
const dialog = document.querySelector("dialog");
const stored = new Map([...document.querySelectorAll("[data-run]")].map((s) => [`#${s.dataset.run}`, s]));
let followed = false;

async function follow() {
  const source = stored.get(location.hash);
  if (!source) return dialog.close();
  const bytes = Uint8Array.from(atob(source.textContent), (character) => character.charCodeAt(0));
  const page = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const frame = Object.assign(document.createElement("iframe"), { title: "Transcripts" });
  frame.sandbox = "allow-scripts";
  frame.srcdoc = await new Response(page).text();
  dialog.querySelector("iframe")?.remove();
  dialog.append(frame);
  dialog.showModal();
}

dialog.addEventListener("close", () => {
  if (!stored.has(location.hash)) return;
  if (followed) history.back();
  else location.replace("#runs");
});
addEventListener("hashchange", () => {
  followed = true;
  follow();
});
follow();
