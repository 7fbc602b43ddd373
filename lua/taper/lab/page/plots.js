// Three kinds of plot on D3: lines with bands, heat maps, and histograms of exponents.
// Users' names only ever go through text(). Looks are set as attributes, so that a saved SVG needs no style sheet.
"use strict";

const INK = "#1c2128", FAINT = "#59636e", RULE = "#e6e9ee", LOST = "#e5484d";
const number = d3.format(".5~g");
const clipped = (name, most) => (name.length > most ? "…" + name.slice(1 - most) : name);

// ---- What every figure has ----

function showTip(lines) {
  const tip = d3.select("#tip").attr("hidden", null).text(lines.join("\n")), box = tip.node().getBoundingClientRect();
  const { clientX, clientY } = d3.event;
  tip.style("left", Math.max(0, clientX + 30 + box.width < innerWidth ? clientX + 14 : clientX - 14 - box.width) + "px")
    .style("top", Math.max(0, Math.min(clientY + 14, innerHeight - box.height)) + "px");
}

function hideTip() {
  d3.select("#tip").attr("hidden", "");
}

function saveSvg(svg, title) {
  const copy = d3.select(svg.node().cloneNode(true)), { width, height } = svg.node().viewBox.baseVal;
  copy.attr("width", width).attr("height", height).selectAll(".pointer").remove();
  const text = new XMLSerializer().serializeToString(copy.node()).replace(/[\0-\x08\v\f\x0e-\x1f]/g, "\ufffd");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  link.download = title.toLowerCase().replace(/[^a-z0-9]+/g, "-") + ".svg";
  link.click();
}

// An empty figure with its button. `clear` starts its picture again, and `option` adds a checkbox.
function figure(parent, title) {
  const frame = parent.append("figure"), svg = frame.append("svg"), controls = frame.append("figcaption");
  controls.append("button").text("Save SVG").on("click", () => saveSvg(svg, title));
  return {
    clear(width, height) {
      svg.attr("viewBox", [0, 0, width, height]).attr("role", "img").attr("aria-label", title)
        .attr("font-family", "sans-serif").attr("font-size", 11).selectAll("*").remove();
      svg.append("rect").attr("width", width).attr("height", height).attr("fill", "#fff");
      svg.append("text").attr("x", 4).attr("y", 15).attr("font-size", 13).attr("font-weight", "bold").attr("fill", INK)
        .text(title);
      return svg;
    },
    option(name, checked, change) {
      const label = controls.insert("label", "button");
      label.append("input").attr("type", "checkbox").property("checked", checked)
        .on("change", function () { change(this.checked); });
      label.append("span").text(" " + name);
    },
  };
}

function label(svg, x, y, text, anchor) {
  return svg.append("text").attr("x", x).attr("y", y).attr("text-anchor", anchor).attr("fill", FAINT).text(text);
}

// ---- Lines ----

// The range that shows the bulk of every series. Values far outside a series' middle half, such as a spike, may be cut.
function typicalRange(series) {
  const sound = series.filter((each) => !each.diverged), ends = [];
  for (const each of sound.length ? sound : series) {
    const values = each.points.filter((p) => p.y !== null).flatMap((p) => [p.low, p.y, p.high]).sort(d3.ascending);
    const first = d3.quantile(values, 0.25), third = d3.quantile(values, 0.75), reach = 4 * (third - first);
    const kept = each.points.length < 5 ? values : values.filter((v) => v >= first - reach && v <= third + reach);
    ends.push(...d3.extent(kept));
  }
  return d3.extent(ends);
}

function scaleFor([low, high], log, range, margin) {
  if (low === undefined) [low, high] = [1, 1];
  const [to, from] = log ? [Math.log, Math.exp] : [(v) => v, (v) => v];
  const pad = low === high ? Math.abs(to(low)) * 0.05 || 1 : (to(high) - to(low)) * margin;
  return (log ? d3.scaleLog() : d3.scaleLinear()).domain([from(to(low) - pad), from(to(high) + pad)]).range(range);
}

// A log scale has too many ticks over a wide range and none over a narrow one.
function ticksOf(scale, log, count) {
  const [low, high] = scale.domain();
  if (!log || high / low < 5) return d3.ticks(low, high, count);
  const digits = high / low > 300 ? [1] : [1, 2, 5];
  return scale.ticks().filter((tick) => digits.includes(Number(tick.toExponential()[0])));
}

function drawLegend(svg, series, left, top, width, toggle) {
  const longest = d3.max(series, (each) => Math.min(each.name.length, 60)), pitch = 34 + 6.2 * longest;
  const across = Math.max(1, Math.floor(width / pitch));
  const items = svg.append("g").selectAll("g").data(series).join("g").attr("class", "legend")
    .attr("transform", (_, i) => `translate(${left + (i % across) * pitch},${top + Math.floor(i / across) * 15})`)
    .attr("opacity", (each) => (each.hidden ? 0.3 : 1)).on("click", toggle);
  items.append("path").attr("d", "M0,-4h20").attr("stroke", (each) => each.colour).attr("stroke-width", 2)
    .attr("stroke-dasharray", (each) => each.dash);
  items.append("text").attr("x", 24).attr("fill", INK).text((each) => clipped(each.name, 60));
  return top + Math.ceil(series.length / across) * 15 - 6;
}

function drawSeries(area, series, x, y, usable) {
  const bounded = (value) => Math.max(-1e4, Math.min(1e4, y(value) || 0));
  const line = d3.line().defined(usable).x((p) => x(p.x)).y((p) => bounded(p.y));
  const band = d3.area().defined(usable).x((p) => x(p.x)).y0((p) => bounded(p.low)).y1((p) => bounded(p.high));
  for (const each of series) {
    const group = area.append("g").attr("fill", each.colour), points = each.points.filter(usable);
    group.append("path").attr("class", "band").attr("opacity", 0.16).attr("d", band(each.points));
    group.append("path").attr("class", "line").attr("fill", "none").attr("stroke", each.colour)
      .attr("stroke-width", 1.4).attr("stroke-dasharray", each.dash).attr("d", line(each.points));
    if (points.length > 12) continue;
    group.append("path").attr("stroke", each.colour)
      .attr("d", points.map((p) => `M${x(p.x)},${bounded(p.low)}V${bounded(p.high)}`).join(""));
    group.selectAll("circle").data(points).join("circle").attr("r", 2.5)
      .attr("cx", (p) => x(p.x)).attr("cy", (p) => bounded(p.y));
  }
}

function valuesAt(series, pixel, x, plot) {
  const nearest = (points) => points[d3.scan(points, (a, b) => Math.abs(x(a.x) - pixel) - Math.abs(x(b.x) - pixel))];
  const at = nearest(series.flatMap((each) => each.points));
  if (!at) return [];
  const lines = [`${plot.x} ${plot.ticks ? plot.ticks.get(at.x) : d3.format("~f")(at.x)}`];
  for (const each of series) {
    const p = each.points.find((point) => point.x === at.x);
    if (!p || p.y === null) continue;
    const band = p.low < p.high ? `  (${number(p.low)} to ${number(p.high)})` : "";
    lines.push(`${each.name}: ${number(p.y)}${plot.unit || ""}${band}`);
  }
  return lines;
}

// Lines with bands. A series has a name, a colour, a dash and points {x, y, low, high}, where y may be null.
// `plot` has a title and the name of x; perhaps a unit, `signed`, `logX`, and `ticks`, a Map from x to its label.
function lines(parent, series, plot) {
  const WIDTH = 580, LEFT = 52, RIGHT = 566, TOP = 26, BOTTOM = 270;
  const frame = figure(parent, plot.title), view = { logX: Boolean(plot.logX), logY: false, whole: false, zoom: null };
  const usable = (p) => p.y !== null && (!view.logX || p.x > 0) && (!view.logY || p.low > 0);

  function draw() {
    const shown = series.filter((each) => !each.hidden), svg = frame.clear(WIDTH, 0);
    const kept = shown.map((each) => ({ ...each, points: each.points.filter(usable) }));
    const points = kept.flatMap((each) => each.points);
    const heights = view.whole ? d3.extent(points.flatMap((p) => [p.low, p.high])) : typicalRange(kept);
    const [xs, ys] = view.zoom || [d3.extent(points, (p) => p.x), plot.signed ? d3.extent([0, ...heights]) : heights];
    const x = scaleFor(xs, view.logX, [LEFT, RIGHT], view.zoom ? 0 : plot.ticks ? 0.08 : 0.01);
    const y = scaleFor(ys, view.logY, [BOTTOM, TOP], view.zoom ? 0 : 0.05);

    const inside = (tick) => x(tick) >= LEFT && x(tick) <= RIGHT;
    const xTicks = plot.ticks ? [...plot.ticks.keys()].filter(inside) : ticksOf(x, view.logX, 7).filter(Number.isInteger);
    const xLabel = plot.ticks ? (tick) => clipped(plot.ticks.get(tick), 20) : d3.format(",~f");
    svg.append("g").attr("class", "x axis").attr("transform", `translate(0,${BOTTOM})`).attr("color", FAINT)
      .call(d3.axisBottom(x).tickValues(xTicks).tickFormat(xLabel).tickSizeOuter(0));
    const axis = svg.append("g").attr("class", "y axis").attr("transform", `translate(${LEFT},0)`).attr("color", FAINT)
      .call(d3.axisLeft(y).tickValues(ticksOf(y, view.logY, 6)).tickSize(LEFT - RIGHT)
        .tickFormat((tick) => number(tick) + (plot.unit || "")));
    axis.select(".domain").remove();
    axis.selectAll("line").attr("stroke", (tick) => (tick === 0 ? FAINT : RULE));
    label(svg, (LEFT + RIGHT) / 2, BOTTOM + 32, plot.x, "middle");

    // A nested svg clips what it holds, and needs no id as a clip path would.
    const box = [LEFT, TOP, RIGHT - LEFT, BOTTOM - TOP];
    const area = svg.append("svg").attr("viewBox", box).attr("x", LEFT).attr("y", TOP)
      .attr("width", box[2]).attr("height", box[3]);
    drawSeries(area, shown, x, y, usable);
    const height = drawLegend(svg, series, LEFT, BOTTOM + 50, RIGHT - LEFT, (each) => {
      each.hidden = !each.hidden;
      draw();
    });
    svg.attr("viewBox", [0, 0, WIDTH, height]).select("rect").attr("height", height);

    const brush = d3.brush().extent([[LEFT, TOP], [RIGHT, BOTTOM]]).on("end", () => {
      if (!d3.event.selection) return;
      const [[left, top], [right, bottom]] = d3.event.selection;
      change({ zoom: [[x.invert(left), x.invert(right)], [y.invert(bottom), y.invert(top)]] });
    });
    svg.append("g").attr("class", "pointer").call(brush).on("dblclick", () => change({})).on("mouseleave", hideTip)
      .on("mousemove", function () { showTip(valuesAt(shown, d3.mouse(this)[0], x, plot)); });
  }

  function change(settings) {
    Object.assign(view, { zoom: null }, settings);
    draw();
  }

  if (!plot.ticks || plot.numeric) frame.option("log x", view.logX, (logX) => change({ logX }));
  if (!plot.signed) frame.option("log y", false, (logY) => change({ logY }));
  frame.option("whole range", false, (whole) => change({ whole }));
  draw();
}

// ---- Heat maps ----

// Cells {row, column, value, text, marked} on a grid; a null value stays grey. `map` has a title, the rows, the columns
// and their name `x`, a sequential `colour` scale, and `format` for the key.
function heatMap(parent, cells, map) {
  const longest = d3.max(map.rows, (row) => Math.min(row.length, 34)), WIDTH = map.width || 400, TOP = 52;
  const left = 8 + 5.6 * longest, right = WIDTH - 8, bottom = TOP + map.rows.length * (map.pitch || 11);
  const svg = figure(parent, map.title).clear(WIDTH, bottom + 36);
  const x = d3.scaleBand(map.columns, [left, right]), y = d3.scaleBand(map.rows, [TOP, bottom]);
  svg.append("g").attr("shape-rendering", "crispEdges").selectAll("rect").data(cells).join("rect").attr("class", "cell")
    .attr("x", (cell) => x(cell.column)).attr("y", (cell) => y(cell.row))
    .attr("width", x.bandwidth()).attr("height", y.bandwidth() - 0.5)
    .attr("fill", (cell) => (cell.value === null ? RULE : map.colour(cell.value)))
    .on("mousemove", (cell) => showTip([cell.row, `${map.x} ${cell.column}`, ...cell.text])).on("mouseleave", hideTip);

  svg.append("g").attr("fill", "#fff").attr("stroke", INK).attr("pointer-events", "none").selectAll("circle")
    .data(cells.filter((cell) => cell.marked)).join("circle").attr("r", 3)
    .attr("cx", (cell) => x(cell.column) + x.bandwidth() / 2).attr("cy", (cell) => y(cell.row) + y.bandwidth() / 2);

  const stride = map.everyColumn ? 1 : Math.ceil(map.columns.length / 5);
  const labelled = map.columns.filter((_, i) => (map.columns.length - 1 - i) % stride === 0);
  svg.append("g").attr("transform", `translate(0,${bottom})`).attr("color", FAINT)
    .call(d3.axisBottom(x).tickValues(labelled).tickSizeOuter(0));
  svg.append("g").attr("transform", `translate(${left},0)`).attr("color", FAINT)
    .call(d3.axisLeft(y).tickSize(0).tickFormat((row) => clipped(row, 34))).attr("font-size", 9)
    .select(".domain").remove();
  label(svg, (left + right) / 2, bottom + 31, map.x, "middle");

  const [low, high] = map.colour.domain(), STEPS = 40, paint = map.colour.interpolator();
  svg.append("g").attr("shape-rendering", "crispEdges").selectAll("rect").data(d3.range(STEPS)).join("rect")
    .attr("x", (i) => left + (i * (right - left)) / STEPS).attr("width", (right - left) / STEPS)
    .attr("y", 36).attr("height", 8).attr("fill", (i) => paint(i / (STEPS - 1)));
  label(svg, left, 32, map.format(low), "start");
  label(svg, right, 32, map.format(high), "end");
}

// ---- Histograms ----

// A monitor row's exponents over the range of its format. Bars outside that range are red, and have the class "lost".
function histogram(parent, row) {
  const WIDTH = 280, BARS = 34, x = d3.scaleLinear([-48, 24], [0, WIDTH]).clamp(true);
  const svg = parent.append("svg").attr("viewBox", [0, 0, WIDTH, BARS + 18]).attr("width", WIDTH);
  const [low, high] = row.range.map(Math.log2), counts = Array.from(row.histogram.counts);
  const bars = counts.map((count, i) => ({ count, exponent: row.histogram.first + i })).filter((bar) => bar.count > 0);
  const height = d3.scaleLinear([0, d3.max(counts)], [1, BARS - 1]);
  const isLost = (bar) => bar.exponent + 1 <= low || bar.exponent > high;
  svg.append("rect").attr("x", x(low)).attr("width", x(high) - x(low)).attr("height", BARS).attr("fill", "#e3eefa");
  svg.append("g").selectAll("rect").data(bars).join("rect").classed("lost", isLost)
    .attr("x", (bar) => x(bar.exponent)).attr("y", (bar) => BARS - height(bar.count))
    .attr("width", 3).attr("height", (bar) => height(bar.count)).attr("fill", (bar) => (isLost(bar) ? LOST : INK));
  svg.append("g").attr("transform", `translate(0,${BARS})`).attr("color", FAINT)
    .call(d3.axisBottom(x).tickValues(d3.range(-40, 24, 8)).tickSize(3).tickSizeOuter(0)).attr("font-size", 9);
}
