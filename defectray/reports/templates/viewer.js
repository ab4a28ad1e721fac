
const MAX_SCALE = 16;
const ZOOM_STEP = 1.5;
const FOCUS_PANE_FRACTION = 0.8; // the most that the defect fills when an image opens
const clamp = (value, minimum, maximum) => Math.max(minimum, Math.min(value, maximum));

function createSvgElement(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

// The full-screen view of the current card beside its reference. Both panes share one center and scale.
function createViewer(gallery) {
  const dialog = getElement("viewer");
  const panes = [getElement("image-pane"), getElement("reference-pane")];
  const [imagePane, referencePane] = panes;
  const pointers = new Map(); // the client position of each pressed pointer
  let image = { width: 1, height: 1 };
  let view = { x: 0, y: 0, scale: 1 }; // the center in image pixels, and CSS pixels per image pixel
  let tool = null; // the box editor
  let isToolActive = false;

  const getFitScale = (width = image.width, height = image.height) => {
    const bounds = imagePane.getBoundingClientRect();
    return Math.min(bounds.width / width, bounds.height / height);
  };
  const toImagePoint = (pane, { x, y }) => new DOMPoint(x, y).matrixTransform(pane.getScreenCTM().inverse());

  function setView(x, y, requestedScale) {
    const scale = clamp(requestedScale, Math.min(getFitScale(), 1), Math.max(getFitScale(), MAX_SCALE));
    const bounds = imagePane.getBoundingClientRect();
    const width = bounds.width / scale;
    const height = bounds.height / scale;
    const clampCenter = (center, size, imageSize) =>
      size >= imageSize ? imageSize / 2 : clamp(center, size / 2, imageSize - size / 2);
    view = { x: clampCenter(x, width, image.width), y: clampCenter(y, height, image.height), scale };
    for (const pane of panes) pane.setAttribute("viewBox", [view.x - width / 2, view.y - height / 2, width, height].join(" "));
    dialog.classList.toggle("pixelated", scale >= 4);
    getElement("zoom-level").textContent = `${Math.round(100 * scale)}%`;
    tool?.render();
  }

  // `anchor` is the image point that stays in its position on the screen.
  function zoomBy(factor, anchor = view) {
    const previous = view;
    setView(view.x, view.y, view.scale * factor);
    const ratio = previous.scale / view.scale;
    setView(anchor.x + (previous.x - anchor.x) * ratio, anchor.y + (previous.y - anchor.y) * ratio, view.scale);
  }

  const fitImage = () => setView(image.width / 2, image.height / 2, getFitScale());

  function showFocus(scale = 1) {
    const [x0, y0, x1, y1] = image.focus ?? [0, 0, image.width, image.height];
    setView((x0 + x1) / 2, (y0 + y1) / 2, scale);
  }

  function layOut() {
    const container = getElement("panes");
    const { width, height } = container.getBoundingClientRect();
    const stackedScale = Math.min(width / image.width, height / 2 / image.height);
    container.classList.toggle("stacked", stackedScale > Math.min(width / 2 / image.width, height / image.height));
    if (!image.focus || getFitScale() >= 1) return fitImage();
    const [x0, y0, x1, y1] = image.focus;
    showFocus(Math.min(1, FOCUS_PANE_FRACTION * getFitScale(x1 - x0, y1 - y0)));
  }

  function showCurrentCard() {
    if (!dialog.open) return;
    const index = gallery.getCurrentIndex();
    const card = gallery.cards[index];
    image = JSON.parse(card.dataset.image);
    pointers.clear();
    isToolActive = false;
    const copyLayers = (selector) => [...card.querySelectorAll(selector)].map((layer) => layer.cloneNode(true));
    getElement("image-layers").replaceChildren(createSvgElement("use", { href: `#pixels-${index}` }));
    getElement("image-layers").append(...copyLayers(tool ? ".anomaly-map" : ".anomaly-map, .box"));
    referencePane.replaceChildren(createSvgElement("use", { href: `#reference-${index}` }));
    referencePane.parentElement.hidden = !image.referencePath;
    getElement("reference-path").textContent = image.referencePath;
    getElement("viewer-path").textContent = image.path;
    getElement("viewer-caption").replaceChildren(card.querySelector(".caption").cloneNode(true));
    getElement("viewer-resolution").textContent = image.resolution;
    getElement("copy-path").textContent = "Copy path";
    layOut();
  }

  function open() {
    if (gallery.getCurrentIndex() < 0) gallery.moveBy(1);
    if (gallery.getCurrentIndex() < 0 || dialog.open) return;
    dialog.showModal();
    dialog.focus();
    showCurrentCard();
  }

  function close() {
    dialog.close();
    document.dispatchEvent(new Event("viewerclose"));
    gallery.showCard(gallery.getCurrentIndex());
  }

  function stopTool() {
    if (isToolActive) tool.cancelDrag();
    isToolActive = false;
  }

  function handlePointerDown(pane, event) {
    if (event.button > 1) return;
    pane.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, { x: event.x, y: event.y });
    stopTool(); // a second finger starts a pinch
    if (tool && pane === imagePane && pointers.size === 1 && event.button === 0 && !event.shiftKey) {
      isToolActive = tool.startDrag(toImagePoint(pane, event), event.target);
    }
  }

  function handlePointerMove(pane, event) {
    const previous = pointers.get(event.pointerId);
    if (!previous) return;
    pointers.set(event.pointerId, { x: event.x, y: event.y });
    if (isToolActive) return tool.continueDrag(toImagePoint(pane, event));
    const step = 1 / view.scale / pointers.size;
    setView(view.x - (event.x - previous.x) * step, view.y - (event.y - previous.y) * step, view.scale);
    const [, other] = [...pointers].find(([id]) => id !== event.pointerId) ?? [];
    if (!other) return;
    const getDistance = (point) => Math.hypot(point.x - other.x, point.y - other.y) || 1;
    const midpoint = { x: (event.x + other.x) / 2, y: (event.y + other.y) / 2 };
    zoomBy(getDistance(event) / getDistance(previous), toImagePoint(pane, midpoint));
  }

  for (const pane of panes) {
    pane.onpointerdown = (event) => handlePointerDown(pane, event);
    pane.onpointermove = (event) => handlePointerMove(pane, event);
    pane.onpointerup = pane.onpointercancel = (event) => {
      pointers.delete(event.pointerId);
      if (isToolActive && event.type === "pointerup") tool.finishDrag();
      stopTool();
    };
    pane.onwheel = (event) => {
      event.preventDefault();
      zoomBy(ZOOM_STEP ** clamp(-event.deltaY / 100, -1, 1), toImagePoint(pane, event));
    };
  }
  gallery.cards.forEach((card, index) => {
    for (const picture of card.querySelectorAll(".picture, .crop")) {
      picture.onclick = () => {
        gallery.showCard(index);
        open();
      };
    }
  });
  dialog.oncancel = (event) => {
    event.preventDefault();
    close();
  };
  getElement("copy-path").onclick = (event) => {
    getSelection().selectAllChildren(getElement("viewer-path"));
    // navigator.clipboard is missing on a page that is served over HTTP.
    if (document.execCommand("copy")) event.target.textContent = "Copied";
  };
  const commands = [
    ["close-viewer", "escape", close],
    ["fit", "f", fitImage],
    ["native", "n", showFocus],
    ["zoom-in", "+", () => zoomBy(ZOOM_STEP)],
    ["zoom-out", "-", () => zoomBy(1 / ZOOM_STEP)],
  ];
  for (const [id, key, action] of commands) getElement(id).onclick = keyBindings[key] = () => dialog.open && action();
  keyBindings.z = () => (dialog.open ? close() : open());
  getElement("previous").onclick = () => gallery.moveBy(-1);
  getElement("next").onclick = () => gallery.moveBy(1);
  getElement("toggle-overlay").onclick = keyBindings.h;
  document.addEventListener("currentcard", showCurrentCard);
  addEventListener("resize", () => dialog.open && layOut());
  return { dialog, open, getImage: () => image, getScale: () => view.scale, setTool: (value) => (tool = value) };
}
