
// Reads the fields as `predict` reads a row, and shows the result. Names are only ever written as text.

const byId = (id) => document.getElementById(id);
const percent = (risk) => (risk < 0.001 ? "under 0.1%" : risk > 0.999 ? "over 99.9%" : `${(100 * risk).toFixed(1)}%`);
const spelt = (value) => String(Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(4)));
const titles = (variables) => variables.map(({ title }) => title).join(", ");

// Returns a number, nothing for an empty field, or the fault.
function readNumber(field) {
  const text = field.value.normalize("NFKC").trim().replace(/^[−–]/, "-");
  if (!text) return {};
  if (/^[+-]?[1-9]\d{0,2},\d{3}$/.test(text)) {
    return { fault: `This could be ${text.replace(",", "")} or ${text.replace(",", ".")}. Type the one that you mean.` };
  }
  const number = /^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i.test(text) ? Number(text.replace(",", ".")) : NaN;
  return Number.isFinite(number) ? { number } : { fault: "This is not a number. Type only the number, or leave it empty." };
}

// Returns a variable's values, a fault that stops the prediction, or a note on what was made of the entry.
function read({ levels, level_titles, counts_as, range, near, unit, used }, field) {
  if (levels.length) {
    if (!field?.value) return {};
    const home = counts_as[field.value];
    const merged = home !== Number(field.value);
    const note = merged ? `Levels with few patients were merged, so this counts as ${level_titles[home]}.` : "";
    return { values: levels.map((_, at) => Number(at === home)), note };
  }
  const { number, fault } = field ? readNumber(field) : {};
  if (number === undefined) return { fault };
  if (range && (number < range[0] || number > range[1])) {
    const outside = `This is outside ${range[0]} to ${range[1]}${unit ? ` ${unit}` : ""}`;
    return used ? { fault: `${outside}.` } : { note: `${outside}, so it is taken as missing.` };
  }
  if (used && near && Math.abs(number - near[0]) > near[1] && number !== 0 && number !== 1) {
    return { fault: "This is far from what the model was trained on, as with a slip or another unit." };
  }
  return { values: [number] };
}

function refusal(entries) {
  const where = (test) => MODEL.variables.filter((variable, at) => test(variable, entries[at]));
  const wrong = where((_, { fault }) => fault);
  if (wrong.length) return `No result: check ${titles(wrong)}.`;
  const gaps = where(({ used }, { values }) => used && !values);
  const needed = gaps.filter(({ required }) => required);
  if (needed.length) return `No result yet: the model needs a value for ${titles(needed)}.`;
  const more = gaps.length - MODEL.most_gaps;
  return more > 0 ? `No result yet: too little is recorded. Enter at least ${more} more value${more > 1 ? "s" : ""}.` : "";
}

function fillNote({ levels, level_titles, unit }, values, expected) {
  const level = (share, at) => (share === 1 ? level_titles[at] : `${percent(share)} ${level_titles[at]}`);
  const taken = levels.length
    ? values.flatMap((share, at) => (share ? [level(share, at)] : [])).join(", ")
    : spelt(values[0]) + (unit ? ` ${unit}` : "");
  return `Missing, so taken as ${taken}${expected ? ", which is expected given the other values" : ""}.`;
}

function annotate(id, { fault, note }) {
  if (!byId(id)) return;
  byId(id).setAttribute("aria-invalid", Boolean(fault));
  byId(`${id}-note`).textContent = fault || note || "";
}

function readExposure() {
  const field = byId("exposure") ?? byId(`field-${PLACES.get(MODEL.exposure)}`);
  const { number, fault } = field ? readNumber(field) : {};
  const lacking = "With no value above 0, there is a rate but no expected count.";
  annotate("exposure", { fault, note: number > 0 ? "" : lacking });
  return number > 0 ? number : NaN;
}

function update() {
  const entries = MODEL.variables.map((variable, at) => read(variable, byId(`field-${at}`)));
  const exposure = readExposure();
  const reason = refusal(entries);
  const row = reason ? null : filled(entries.map(({ values }) => values ?? null));
  const results = row && predicted(row, exposure);
  const gaps = MODEL.variables.filter(({ used }, at) => results && used && !entries[at].values);
  MODEL.variables.forEach((variable, at) => {
    const note = gaps.includes(variable) ? fillNote(variable, row[at], MODEL.expectation?.filled[at]) : entries[at].note;
    annotate(`field-${at}`, { fault: entries[at].fault, note });
  });
  const filledIn = gaps.length ? `Filled in: ${gaps.length > 3 ? `${gaps.length} missing values` : titles(gaps)}.` : "";
  byId("reason").textContent = results ? filledIn : reason || "No result: these numbers are too large to score.";
  byId("results").hidden = !results;
  document.querySelectorAll("data.number").forEach((shown, at) => {
    const value = results ? results[at] : NaN;
    const text = "risk" in shown.dataset ? percent(value) : `${spelt(value)} ${shown.dataset.unit}`.trim();
    [shown.value, shown.textContent] = Number.isNaN(value) ? ["", "–"] : [value, text];
  });
  if (byId("called")) {
    const at = results ? called(results) : -1;
    [byId("called").value, byId("called").textContent] = [MODEL.class_names[at] ?? "", MODEL.class_titles[at] ?? ""];
  }
}

document.addEventListener("input", update);
window.addEventListener("pageshow", update);
byId("clear").addEventListener("click", () => {
  const fields = document.querySelectorAll("input, select");
  fields.forEach((field) => (field.value = ""));
  fields[0]?.focus();
  update();
});
update();
