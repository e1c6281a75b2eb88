// The arithmetic of MODEL, which is an Equation. A row has a list for each variable: its number, or its levels' shares.
// A gap is null.

const sum = (values) => values.reduce((total, value) => total + value, 0);
const clip = (value, low, high) => Math.min(Math.max(value, low), high);
const normalised = (values) => values.map((value) => value / sum(values));
const PLACES = new Map(MODEL.variables.map((variable, at) => [variable.name, at]));
const KNOTS = new Map(MODEL.knots);

// NumPy rounds a half to the even neighbour, and JavaScript rounds it up.
const rounded = (value) => (Math.abs(value % 1) === 0.5 ? 2 * Math.round(value / 2) : Math.round(value));

// Solves equations whose last column is their right side, by the method of Gauss and Jordan.
function solved(system) {
  for (let turn = 0; turn < system.length; turn++) {
    const pivot = system[turn].map((value) => value / system[turn][turn]);
    system = system.map((row, at) => (at === turn ? pivot : row.map((value, k) => value - row[turn] * pivot[k])));
  }
  return system.map((row) => row[row.length - 1]);
}

function filled(row) {
  const found = row.map((values, at) => values ?? MODEL.variables[at].fill);
  if (!MODEL.expectation) return found;
  const { filled: expected, units, means, slopes, step, farthest } = MODEL.expectation;
  const owners = MODEL.variables.flatMap((variable, at) => variable.fill.map(() => at));
  const away = found
    .flatMap((values, at) => {
      const { levels, fill } = MODEL.variables[at];
      return levels.length ? values : (values[0] - fill[0]) / (units[at] || Infinity);
    })
    .map((value, part) => (row[owners[part]] ? value - means[part] : 0));
  const gaps = [...owners.keys()].filter((part) => !row[owners[part]] && expected[owners[part]]);
  const system = gaps.map((part) => [
    ...gaps.map((other) => (part === other) - slopes[part][other]),
    sum(slopes[part].map((slope, other) => slope * away[other])),
  ]);
  const solution = solved(system).map((value, k) => clip(value + means[gaps[k]], -farthest, farthest));
  return MODEL.variables.map(({ levels, fill, range }, at) => {
    const own = solution.filter((_, k) => owners[gaps[k]] === at).map((value) => rounded(value / step) * step);
    if (!own.length) return found[at];
    if (!levels.length) return [clip(fill[0] + units[at] * own[0], ...(range ?? [-Infinity, Infinity]))];
    const shares = own.map((share) => clip(share, 0, 1));
    return sum(shares) ? normalised(shares) : fill;
  });
}

function piece(number, knots, which) {
  const [own, before, last] = [knots[which - 1], ...knots.slice(-2)];
  const cube = (knot) => Math.max(number - knot, 0) ** 3;
  const reach = (last - own) / (last - before);
  return (cube(own) - reach * cube(before) + (reach - 1) * cube(last)) / (last - knots[0]) ** 2;
}

function partOf(row, [column, level, shape, value]) {
  const at = PLACES.get(column);
  if (level !== null) return row[at][MODEL.variables[at].levels.indexOf(level)];
  const [number] = row[at];
  // As in `predict`, a cut and a given risk are single-precision numbers.
  const [own, cut] = [number, value].map(Math.fround);
  const risk = clip(own, MODEL.nearest, 1 - MODEL.nearest);
  return {
    value: () => number,
    spline: () => piece(number, KNOTS.get(column), value),
    log: () => Math.log(number),
    "^": () => number ** value,
    logit: () => Math.log(risk / (1 - risk)),
    cloglog: () => Math.log(-Math.log1p(-risk)),
    "<": () => own < cut,
    "<=": () => own <= cut,
    ">": () => own > cut,
    ">=": () => own >= cut,
  }[shape]();
}

// Returns the mean of each result over the sites' random intercepts.
function averaged(results, linear) {
  const each = MODEL.quadrature.map(([node, share]) =>
    results(linear.map((own) => own + MODEL.site_sd * node)).map((result) => share * result),
  );
  return each[0].map((_, at) => sum(each.map((own) => own[at])));
}

function multinomial(linear) {
  const highest = Math.max(0, ...linear);
  return normalised([0, ...linear].map((own) => Math.exp(own - highest)));
}

function cumulative([linear]) {
  const ends = [0, ...MODEL.thresholds.map((threshold) => 1 / (1 + Math.exp(linear - threshold))), 1];
  return ends.slice(1).map((end, at) => end - ends[at]);
}

// Returns the event's risk by each horizon, and then each competing cause's.
function incidence(linear) {
  const { times, hazards, horizons } = MODEL.baseline;
  let free = 1;
  let risks = linear.map(() => 0);
  const byTime = hazards.map((now, at) => {
    const own = now.map((hazard, k) => (hazard - (at ? hazards[at - 1][k] : 0)) * Math.exp(Math.min(linear[k], 200)));
    const total = sum(own);
    risks = risks.map((risk, k) => risk - (total ? (free * Math.expm1(-total) * own[k]) / total : 0));
    free *= Math.exp(-total);
    return risks;
  });
  const causes = [linear.length - 1, ...(MODEL.competes ? linear.slice(1).keys() : [])];
  return causes.flatMap((cause) => horizons.map((horizon) => byTime[times.indexOf(horizon)][cause]));
}

// Returns the numbers that the page shows, from a row with no gaps. It is null if they are too large.
function predicted(row, exposure) {
  const term = ([size, parts]) => parts.reduce((product, part) => product * partOf(row, part), size);
  const linear = MODEL.predictors.map(([, terms]) => sum(terms.map(term)));
  if (!linear.every((own) => Number.isFinite(Math.fround(own)))) return null;
  if (MODEL.link === "identity") return linear;
  if (MODEL.link === "log hazard") return [...averaged(incidence, linear), Math.exp(linear[linear.length - 1])];
  if (MODEL.link === "log") {
    const rate = Math.exp(Math.min(linear[0] + MODEL.site_sd ** 2 / 2, 40));
    return MODEL.exposure ? [rate, rate * exposure] : [rate];
  }
  const risks = averaged(MODEL.link === "logit" ? multinomial : cumulative, linear);
  return normalised(risks.map((risk, at) => risk ** MODEL.power * (MODEL.class_weights[at] ?? 1)));
}

// Returns the predicted class. Of two, a risk that equals the threshold is a case.
function called(risks) {
  const ratios = risks.map((risk, at) => risk / MODEL.bars[at]);
  return risks.length === 2 ? Number(risks[1] >= MODEL.bars[1]) : ratios.indexOf(Math.max(...ratios));
}
