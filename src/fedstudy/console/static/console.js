// Every page works without this. It keeps the live parts current, and says when a form is at work.
"use strict";

const EVERY = 2000; // milliseconds
const CONTROLS = "a, button, summary";

function replace(part, fresh) {
  const focused = part.contains(document.activeElement) ? document.activeElement.textContent : null;
  part.replaceChildren(...fresh.childNodes);
  if (focused !== null) {
    // Only the same control may keep the focus, or a key could press another that took its place.
    const same = [...part.querySelectorAll(CONTROLS)].find((one) => one.textContent === focused);
    part.tabIndex = -1;
    (same ?? part).focus({ preventScroll: true });
  }
}

function keepCurrent() {
  const parts = [...document.querySelectorAll("[data-live]")];
  const last = new Map(parts.map((part) => [part, part.innerHTML]));
  const lost = document.getElementById("lost");

  async function look() {
    if (!document.hidden && !document.querySelector("[aria-busy]")) {
      try {
        const answer = await fetch(location.href);
        const page = new DOMParser().parseFromString(await answer.text(), "text/html");
        lost.hidden = answer.ok;
        for (const part of answer.ok ? parts : []) {
          const fresh = page.getElementById(part.id);
          if (fresh && fresh.innerHTML !== last.get(part)) {
            last.set(part, fresh.innerHTML);
            replace(part, fresh);
          }
        }
      } catch {
        lost.hidden = false;
      }
    }
    setTimeout(look, EVERY);
  }
  setTimeout(look, EVERY);
}

if ("repeatable" in document.body.dataset && document.querySelector("main [data-live]")) keepCurrent();

document.addEventListener("submit", (event) => {
  if (event.target.querySelector("[aria-busy]")) event.preventDefault();
  else event.submitter?.setAttribute("aria-busy", "true");
});

addEventListener("pageshow", () => {
  for (const button of document.querySelectorAll("[aria-busy]")) button.removeAttribute("aria-busy");
  document.querySelector("[data-first]")?.focus();
});

document.addEventListener("change", ({ target }) => {
  if (target.dataset.largest) {
    const size = [...target.files].reduce((sum, file) => sum + file.size, 0);
    const largest = Number(target.dataset.largest);
    target.setCustomValidity(size > largest ? `This is over the limit of ${largest / 1e6} MB.` : "");
  }
});

for (const button of document.querySelectorAll("[data-print]")) {
  button.hidden = false;
  button.addEventListener("click", () => print());
}
