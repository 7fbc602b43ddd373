// Uses the page as a reader would, and writes what it saw into #seen as JSON.
(async () => {
  const seen = { errors: window.errors, requests: performance.getEntriesByType("resource").length };
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const plot = (title) => all("figure").find((each) => each.querySelector("svg").getAttribute("aria-label") === title);
  const ticks = (figure, axis) => all(`.${axis}.axis .tick`, figure).map((tick) => tick.__data__);
  const check = (figure, name) => all("label", figure).find((each) => each.textContent.includes(name)).click();
  const tip = () => document.getElementById("tip").textContent;

  function mouse(type, element, across, down, target = element) {
    const box = element.getBoundingClientRect();
    const place = { clientX: box.left + across * box.width, clientY: box.top + down * box.height };
    target.dispatchEvent(new MouseEvent(type, { ...place, bubbles: true, cancelable: true, view: window }));
  }

  async function saved(figure) {
    let blob;
    URL.createObjectURL = (made) => { blob = made; return "#"; };
    HTMLAnchorElement.prototype.click = () => {};
    figure.querySelector("button").click();
    const picture = new DOMParser().parseFromString(await blob.text(), "image/svg+xml");
    return { valid: !picture.querySelector("parsererror"), marks: all(".line, .cell", picture).length };
  }

  try {
    seen.titles = all("figure > svg").map((svg) => svg.getAttribute("aria-label"));
    const loss = plot("Training loss"), overlay = () => loss.querySelector(".overlay");
    seen.legend = all(".legend", loss).map((item) => item.textContent);
    seen.bands = all(".band", loss).length;
    seen.top = Math.max(...ticks(loss, "y"));
    check(loss, "whole range");
    seen.whole_top = Math.max(...ticks(loss, "y"));
    check(loss, "log y");
    seen.log_ticks = ticks(loss, "y");

    mouse("mousemove", overlay(), 0.999, 0.5);
    seen.hover = tip();
    const area = overlay();
    mouse("mousedown", area, 0.5, 0.1);
    mouse("mousemove", area, 0.75, 0.9, window);
    mouse("mouseup", area, 0.75, 0.9, window);
    seen.zoomed = d3.extent(ticks(loss, "x"));
    mouse("dblclick", overlay(), 0.5, 0.5);
    seen.unzoomed = d3.extent(ticks(loss, "x"));
    await new Promise((resume) => setTimeout(resume)); // D3 swallows the click that ends a drag
    seen.saved = [await saved(loss), await saved(plot("SNR in forward"))];
    mouse("click", loss.querySelector(".legend"), 0.5, 0.5);
    seen.lines_left = all(".line", loss).length;

    const difference = plot("Training loss against a, paired by seed");
    mouse("mousemove", difference.querySelector(".overlay"), 0.999, 0.5);
    seen.difference = tip();
    const product = all("select")[1];
    product.selectedIndex = 1;
    product.dispatchEvent(new Event("change"));
    mouse("mousemove", plot("Underflow in weight_grad").querySelector(".cell"), 0.5, 0.5);
    seen.cell = tip();
    seen.lost = all(".lost").length;
    seen.kept = all("circle", plot("Error of the gradient")).length;
    seen.images = all("img").length;
    seen.broken = all("svg *").filter((each) => [...each.attributes].some(({ value }) => /NaN/.test(value))).length;
  } catch (error) {
    seen.errors.push(String(error.stack));
  }
  document.getElementById("seen").textContent = encodeURIComponent(JSON.stringify(seen));
})();
