// The sections of the page, from the figures that report.lua puts in it.

const { trials, varied, measure, baseline, sensitivity } = JSON.parse(document.getElementById("figures").textContent);

// Okabe and Ito's colours, which stay apart for colour-blind readers, and then more.
const colourOf = d3.scaleOrdinal(["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c6d31", "#7f7f7f",
  "#6a3d9a", "#000000", "#a6b800", "#b2182b"]);
const dashOf = d3.scaleOrdinal(["none", "6 3", "2 2", "8 2 2 2", "12 4"]);
const percent = d3.format(".2~%");
const unique = (list) => [...new Set(list)];
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const settingOf = (trial, keys) => keys.map((key) => `${key.replace(/_/g, "-")}=${trial.vary[key]}`).join(", ");
const nameOf = (trial, keys = varied) => [trial.precision, settingOf(trial, keys)].filter(Boolean).join(", ");

function section(title, text) {
  const body = d3.select("main").append("section");
  body.append("h2").text(title);
  body.append("p").text(text);
  return body;
}

function menu(parent, name, labels, first, change) {
  const select = parent.append("label").text(name + " ").append("select");
  select.selectAll("option").data(labels).join("option").text((text) => text);
  select.property("selectedIndex", first).on("change", change);
  return () => select.property("selectedIndex");
}

// ---- Losses ----

// Colours tell precisions apart and dashes the varied options; with one precision, colours take the options.
function styled(trial, keys, points) {
  const setting = settingOf(trial, keys), alone = trials.every((each) => each.precision === trials[0].precision);
  const [colour, dash] = alone ? [colourOf(setting), "none"]
    : [colourOf(trial.precision), setting ? dashOf(setting) : "none"];
  return { name: nameOf(trial, keys), colour, dash, points, diverged: trial.runs.some((run) => run.diverged) };
}

function spread(x, values) {
  const known = values.filter((value) => value !== null && value !== undefined);
  return { x, y: known.length ? d3.mean(known) : null, low: d3.min(known), high: d3.max(known) };
}

// The mean over the seeds at each step, and their range. `value(loss, step, seed)` gives what is plotted.
function overSeeds(trial, kind, value) {
  const curves = trial.runs.map((run) => new Map(run[kind]));
  const steps = unique(curves.flatMap((curve) => [...curve.keys()])).sort(d3.ascending);
  return steps.map((step) => spread(step, curves.map((curve, seed) => value(curve.get(step), step, seed))));
}

function differences(trial, kind) {
  const bases = trials[trial.against].runs.map((run) => new Map(run[kind]));
  return overSeeds(trial, kind, (loss, step, seed) => {
    const base = bases[seed].get(step);
    return base && typeof loss === "number" ? (100 * (loss - base)) / Math.abs(base) : null;
  });
}

function againstOption(plots, key) {
  const others = varied.filter((each) => each !== key), values = unique(trials.map((trial) => trial.vary[key]));
  const numeric = values.every((value) => typeof value === "number");
  const place = (value) => (numeric ? value : values.indexOf(value));
  const series = d3.nest().key((trial) => nameOf(trial, others)).entries(trials).map(({ values: group }) => {
    const points = group.map((trial) => spread(place(trial.vary[key]), trial.runs.map((run) => run.loss)));
    return { ...styled(group[0], others, points.sort((a, b) => a.x - b.x)), diverged: false };
  });
  const x = key.replace(/_/g, "-"), ticks = new Map(values.map((value) => [place(value), String(value)]));
  lines(plots, series, { title: `${capital(measure)} against ${x}`, x, ticks, numeric, logX: numeric && d3.min(values) > 0 });
}

function lossSection() {
  const plots = section("Loss", "Bands span the seeds. Drag to zoom, double-click to go back, and click a name to hide "
    + "it. Spikes may leave a plot unless it shows the whole range.").append("div").attr("class", "plots");
  const paired = trials.filter((trial) => trial.against !== undefined);
  for (const kind of ["training", "validation"]) {
    if (!trials.some((trial) => trial.runs.some((run) => run[kind].length))) continue;
    const title = capital(kind) + " loss";
    lines(plots, trials.map((trial) => styled(trial, varied, overSeeds(trial, kind, (loss) => loss))), { title, x: "step" });
    if (!paired.length) continue;
    lines(plots, paired.map((trial) => styled(trial, varied, differences(trial, kind))),
      { title: `${title} against ${baseline}, paired by seed`, x: "step", unit: "%", signed: true });
  }
  for (const key of varied) againstOption(plots, key);
}

// ---- Layers ----

const decibels = (snr) => (snr === null || snr === undefined ? "exact" : snr.toFixed(1) + " dB");

// A log scale of colours over at most four decades of these sizes.
function sizeScale(sizes) {
  const [least = 0, most = 1] = d3.extent(sizes.filter((size) => size > 0 && size < Infinity));
  return d3.scaleSequentialLog([Math.min(most / 2, Math.max(most / 1e4, least)), most], d3.interpolateYlOrRd).clamp(true);
}

// One rounding may serve both of an operand's products.
const productsOf = (row) => row.products || [row.product || "all"];

function heatMaps(parent, heat, product) {
  const series = heat.series.filter((each) => productsOf(each).includes(product));
  const rowOf = (each) => `${each.layer} ${each.operand}`;
  const column = (i) => series.flatMap((each) => each.cells.map((cell) => cell[i])).filter((value) => value !== null);
  // The few layers that a recipe leaves wide would take up most of the scale.
  const ratios = column(1).sort(d3.ascending), worst = ratios[0] || 0, good = d3.quantile(ratios, 0.75) || 0;
  const snr = d3.scaleSequential([Math.max(good, worst + 1), worst], d3.interpolateYlGnBu).clamp(true);
  const maps = [["SNR", snr, decibels], ["Underflow", sizeScale(column(2)), d3.format(".2~p")],
    ["Clipping", sizeScale(column(3)), d3.format(".2~p")]];
  maps.forEach(([name, colour, format], i) => {
    const cells = series.flatMap((each) => each.cells.map(([step, ...figures]) => {
      const value = i === 0 ? figures[i] : figures[i] || null;
      return { row: rowOf(each), column: step, value, text: [`${name}: ${format(figures[i])}`] };
    }));
    const title = product === "all" ? name : `${name} in ${product}`;
    heatMap(parent, cells, { title, rows: series.map(rowOf), columns: heat.steps, x: "step", colour, format });
  });
}

function histograms(parent, rows) {
  const operands = unique(rows.map((row) => row.operand)), table = parent.append("table");
  table.append("tr").selectAll("th").data(["layer", ...operands]).join("th").text((name) => name);
  for (const layer of unique(rows.map((row) => row.layer))) {
    const line = table.append("tr");
    line.append("td").text(layer);
    for (const operand of operands) {
      const row = rows.find((each) => each.layer === layer && each.operand === operand), cell = line.append("td");
      if (!row) continue;
      histogram(cell, row);
      cell.append("small").text(`${row.format}, amax ${d3.format(".3~g")(row.amax)}, scale ${d3.format(".3~g")(row.scale)}`);
      cell.append("small").text(`${percent(row.flushed)} flushed, ${percent(row.clipped)} clipped, ${decibels(row.snr)}`);
    }
  }
}

function layerSection(watched) {
  const body = section("Each layer against its format", "For the first seed: the signal over the rounding noise, the "
    + "share of values that became zero, and the share beyond the format's largest. Darker is worse, and grey is none.");
  const products = unique(watched.flatMap((trial) => trial.layers.flatMap(productsOf)));
  const choices = body.append("div").attr("class", "choices"), maps = body.append("div").attr("class", "plots maps");
  const chosenTrial = menu(choices, "Run", watched.map((trial) => nameOf(trial)), watched.length - 1, draw);
  const chosenProduct = menu(choices, "Product", products, 0, draw);
  const details = body.append("details");
  details.append("summary").text("Exponents at the last step");
  details.append("p").text("After scaling. The shaded band is the format's range, and red bars lie outside it.");
  const table = details.append("div").attr("class", "scroll");

  function draw() {
    const trial = watched[chosenTrial()], product = products[chosenProduct()];
    const rows = trial.layers.filter((row) => productsOf(row).includes(product));
    maps.html("");
    if (trial.heat && rows.length) heatMaps(maps, trial.heat, product);
    histograms(table.html(""), rows);
  }
  draw();
}

// ---- Sensitivity ----

function sensitivitySection() {
  const plots = section("Each rounding alone", "What rounding one operand of one product does, with all else in full precision. "
    + "Darker is worse, grey is no change, and a dot marks what the new recipe keeps in bfloat16.").append("div").attr("class", "plots");
  const rows = sensitivity.slice().sort((a, b) => a.position - b.position), brief = d3.format(".2~e");
  const columnOf = (row) => `${row.product.replace("_grad", " grad")}: ${row.operand}`;
  for (const [title, read] of [["Error of the gradient", (row) => row.error], ["Change of the loss", (row) => row.loss],
    ["1 - cosine of the gradient", (row) => 1 - row.cosine], ["Bias of the gradient", (row) => row.bias]]) {
    const cells = rows.map((row) => {
      const value = row.error === null ? Infinity : read(row); // JSON has null for an overflow
      const text = [`${title}: ${brief(value)}`, ...(row.kept ? ["kept in bfloat16"] : [])];
      return { row: row.layer, column: columnOf(row), value: Math.abs(value) || null, text, marked: row.kept };
    });
    const colour = sizeScale(cells.map((cell) => cell.value));
    heatMap(plots, cells, { title, rows: unique(cells.map((cell) => cell.row)), columns: unique(rows.map(columnOf)),
      x: "product: operand", colour, format: brief, width: 680, pitch: 14, everyColumn: true });
  }
}

// ---- The page ----

// The page of a run that is still training loads itself again, but not under a reader who is using it.
function keepFresh(seconds) {
  let used = false;
  addEventListener("pointerdown", () => { used = true; }, true);
  setInterval(() => { if (!used) location.reload(); }, 1000 * seconds);
  d3.select("body").insert("p", "main").text("Still training. The page refreshes until you click in it; reload to go on.");
}

if (trials.length) lossSection();
if (trials.some((trial) => trial.layers)) layerSection(trials.filter((trial) => trial.layers));
if (sensitivity) sensitivitySection();
d3.selectAll('meta[name="refresh-after"]').each(function () { keepFresh(Number(this.content)); });
