
// In CSS pixels.
const HANDLE_SIZE = matchMedia("(pointer: coarse)").matches ? 22 : 10;
const MIN_DRAG_DISTANCE = 4;
const BOX_FONT_SIZE = 13;

function createBoxElement([x0, y0, x1, y1]) {
  return createSvgElement("rect", { class: "box", x: x0, y: y0, width: x1 - x0, height: y1 - y0 });
}

// Draw, move, resize and delete the current image's boxes in the viewer. A drag pans unless editing is on.
function createBoxEditor(viewer, { getBoxes, setBoxes, allowsBoxes }) {
  let isEditing = false;
  let selectedIndex = -1;
  let drag = null; // {index, start, anchor, corners}. `anchor` is the fixed corner, or null for a move.

  function render() {
    const pixelSize = 1 / viewer.getScale();
    const boxes = getBoxes().slice();
    if (drag?.corners) boxes[drag.index] = { label: boxes[drag.index]?.label, corners: drag.corners };
    const elements = boxes.flatMap(({ corners, label }, index) => {
      const [x0, y0, x1, y1] = corners;
      const box = createBoxElement(corners);
      box.dataset.index = index;
      box.classList.toggle("selected", index === selectedIndex);
      const fontSize = BOX_FONT_SIZE * pixelSize;
      const text = createSvgElement("text", { class: "box-label", x: x0, y: y0 - fontSize / 2, "font-size": fontSize });
      text.textContent = label ?? "?";
      if (index !== selectedIndex) return [box, text];
      const size = HANDLE_SIZE * pixelSize;
      const handles = [[x0, y0, x1, y1], [x1, y0, x0, y1], [x0, y1, x1, y0], [x1, y1, x0, y0]].map(([x, y, ...anchor]) => {
        const position = { x: x === x0 ? x - size : x, y: y === y0 ? y - size : y, width: size, height: size };
        return createSvgElement("rect", { class: "handle", ...position, "data-index": index, "data-anchor": anchor });
      });
      return [box, text, ...handles];
    });
    getElement("editor-layer").replaceChildren(...elements);
    viewer.dialog.classList.toggle("editing", isEditing && allowsBoxes());
    getElement("edit-boxes").setAttribute("aria-pressed", isEditing);
    getElement("edit-boxes").disabled = !allowsBoxes();
    getElement("delete-box").disabled = selectedIndex < 0;
  }

  function selectBox(index) {
    selectedIndex = index;
    drag = null;
    render();
  }

  function startDrag(start, target) {
    if (!isEditing || !allowsBoxes()) return false;
    const index = Number(target.dataset.index ?? -1);
    selectBox(index);
    if (index < 0) drag = { index: getBoxes().length, start, anchor: [start.x, start.y] };
    else drag = { index, start, anchor: target.dataset.anchor?.split(",").map(Number) ?? null };
    return true;
  }

  function continueDrag({ x, y }) {
    if (!drag) return;
    const { index, start, anchor } = drag;
    if (!drag.corners && Math.hypot(x - start.x, y - start.y) * viewer.getScale() < MIN_DRAG_DISTANCE) return;
    const { width, height } = viewer.getImage();
    if (anchor) {
      const getRange = (values, size) => values.map((value) => Math.round(clamp(value, 0, size))).sort((a, b) => a - b);
      const [x0, x1] = getRange([anchor[0], x], width);
      const [y0, y1] = getRange([anchor[1], y], height);
      drag.corners = [x0, y0, x1, y1];
    } else {
      const [x0, y0, x1, y1] = getBoxes()[index].corners;
      const dx = Math.round(clamp(x - start.x, -x0, width - x1));
      const dy = Math.round(clamp(y - start.y, -y0, height - y1));
      drag.corners = [x0 + dx, y0 + dy, x1 + dx, y1 + dy];
    }
    render();
  }

  function finishDrag() {
    const { index, corners } = drag ?? {};
    if (!corners || corners[0] === corners[2] || corners[1] === corners[3]) return;
    const boxes = getBoxes().slice();
    boxes[index] = { corners, label: boxes[index]?.label ?? null };
    setBoxes(boxes);
    selectBox(index);
  }

  function deleteBox() {
    if (selectedIndex < 0) return;
    setBoxes(getBoxes().toSpliced(selectedIndex, 1));
    selectBox(-1);
  }

  function toggleEditing() {
    isEditing = !(isEditing && viewer.dialog.open);
    if (isEditing && !getElement("overlay").checked) getElement("overlay").click();
    viewer.open();
    selectBox(-1);
  }

  getElement("edit-boxes").onclick = keyBindings.b = toggleEditing;
  getElement("delete-box").onclick = keyBindings.delete = keyBindings.backspace = deleteBox;
  document.addEventListener("currentcard", () => selectBox(-1));
  document.addEventListener("viewerclose", () => selectBox(-1));
  viewer.setTool({ render, startDrag, continueDrag, finishDrag, cancelDrag: () => selectBox(selectedIndex) });
  return { render, getSelectedIndex: () => selectedIndex, clearSelection: () => selectBox(-1) };
}
