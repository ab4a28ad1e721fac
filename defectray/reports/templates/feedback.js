
const CLASS_KEY_COUNT = 10;

// Connect the label store to the cards, the viewer and the keyboard. Every change renders from the store.
function setUpFeedback(config, gallery, viewer) {
  const { rows } = config;
  const store = createLabelStore(config, render);
  const getCurrentRow = () => rows[gallery.getCurrentIndex()];
  const getBoxes = (row, annotation = store.getAnnotation(row.image)) => annotation?.boxes ?? row.boxes;
  const editor = createBoxEditor(viewer, {
    getBoxes: () => (getCurrentRow() ? getBoxes(getCurrentRow()) : []),
    allowsBoxes: () => Boolean(getCurrentRow()?.allowsBoxes),
    setBoxes: (boxes) =>
      store.updateAnnotation(getCurrentRow().image, (annotation) => {
        const label = annotation?.label ?? null;
        return buildAnnotation(label === GOOD ? null : label, boxes); // a box on a good image needs a new class
      }),
  });
  const renderedStates = new WeakMap();

  // Boxes without a class take `label`. If every box has another class, the image takes the first box's.
  function buildAnnotation(label, boxes) {
    const labeledBoxes = boxes.map((box) => ({ corners: box.corners, label: box.label ?? label }));
    const hasOnlyOtherClasses = label && boxes.length && labeledBoxes.every((box) => box.label !== label);
    return { label: hasOnlyOtherClasses ? labeledBoxes[0].label : label, boxes: labeledBoxes };
  }

  // Label the selected box, or else the image and all its boxes. Return whether the image was labeled as a whole.
  function assignLabel(row, label) {
    const selectedIndex = label === GOOD ? -1 : editor.getSelectedIndex();
    store.updateAnnotation(row.image, (annotation) => {
      if (label === GOOD) return buildAnnotation(GOOD, []);
      const boxes = annotation?.label === GOOD ? row.boxes : getBoxes(row, annotation);
      const relabel = (box, index) => (selectedIndex < 0 || index === selectedIndex ? { ...box, label } : box);
      return buildAnnotation((selectedIndex >= 0 && annotation?.label) || label, boxes.map(relabel));
    });
    editor.clearSelection();
    return selectedIndex < 0;
  }

  // Accept what the card shows: the user's label if there is one, and otherwise the prediction.
  function confirmLabel(row) {
    store.updateAnnotation(row.image, (annotation) => {
      const boxes = getBoxes(row, annotation);
      const needsClass = !row.predicted || (row.predicted === GOOD && boxes.length > 0);
      return annotation?.label || needsClass ? annotation : buildAnnotation(row.predicted, boxes);
    });
    return Boolean(store.getAnnotation(row.image)?.label);
  }

  function clearLabel(row) {
    editor.clearSelection();
    store.updateAnnotation(row.image, () => null);
  }

  // `action` returns whether to advance. Without a current card, the key only selects the first one.
  const applyAndAdvance = (action) => (!getCurrentRow() || action(getCurrentRow())) && gallery.moveBy(1);

  function revert(action) {
    editor.clearSelection();
    const image = action();
    if (image !== null) gallery.showCard(rows.findIndex((row) => row.image === image));
  }

  function saveFeedback() {
    const table = store.exportTable();
    if (table === null) return;
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([table], { type: "text/csv" }));
    link.download = "feedback.csv";
    link.click();
  }

  // Skip an element whose state is unchanged, because replacing the options of an open menu closes it.
  function renderIfChanged(element, state, renderElement) {
    const serializedState = JSON.stringify(state);
    if (renderedStates.get(element) !== serializedState) renderElement(element);
    renderedStates.set(element, serializedState);
  }

  function describeAnnotation(annotation) {
    if (!annotation) return "";
    if (!annotation.label) return "Choose a class";
    const boxCount = annotation.boxes.length;
    const labels = new Set([annotation.label, ...annotation.boxes.map((box) => box.label)]);
    return `✓ ${[...labels].join(", ")}${boxCount ? `, ${boxCount} ${boxCount > 1 ? "boxes" : "box"}` : ""}`;
  }

  function renderCard(card, row, annotation, classes) {
    const menu = card.querySelector("select");
    const options = classes.map((name, index) => new Option(name, index));
    menu.replaceChildren(new Option(annotation ? "No label" : "Relabel as…", -1), ...options);
    menu.value = classes.indexOf(annotation?.label);
    card.classList.toggle("labeled", Boolean(annotation?.label));
    card.classList.toggle("incomplete", annotation?.label === null);
    card.querySelector(".user-label").textContent = describeAnnotation(annotation);
    card.querySelector(".confirm").disabled = !row.predicted || Boolean(annotation?.label);
    if (!row.allowsBoxes) return;
    card.querySelector(".boxes").replaceChildren(...getBoxes(row, annotation).map((box) => createBoxElement(box.corners)));
  }

  function createButton(text, onclick, key) {
    const button = Object.assign(document.createElement("button"), { type: "button", onclick });
    if (key !== undefined) button.append(Object.assign(document.createElement("kbd"), { textContent: key }), " ");
    button.append(text);
    return button;
  }

  function createClassButtons(classes, removableClasses) {
    return classes.flatMap((name, index) => {
      const labelImage = () => applyAndAdvance((row) => assignLabel(row, name));
      const button = createButton(name, labelImage, index < CLASS_KEY_COUNT ? index : undefined);
      if (!removableClasses.includes(name)) return [button];
      const removeButton = createButton("×", () => store.removeClass(name));
      removeButton.ariaLabel = removeButton.title = `Remove the class ${name}`;
      return [button, removeButton];
    });
  }

  function render() {
    const classes = store.listClasses();
    gallery.cards.forEach((card, index) => {
      const annotation = store.getAnnotation(rows[index].image);
      renderIfChanged(card, [annotation, classes], () => renderCard(card, rows[index], annotation, classes));
    });
    const usedClasses = store.listUsedClasses();
    const removableClasses = classes.filter((name) => !config.classes.includes(name) && !usedClasses.has(name));
    for (const [id, removable] of [["legend", removableClasses], ["viewer-classes", []]]) {
      const renderButtons = (element) => element.replaceChildren(...createClassButtons(classes, removable));
      renderIfChanged(getElement(id), [classes, removable], renderButtons);
    }
    const { labeled, unsaved, withoutClass, withoutCard } = store.getCounts();
    const statusParts = [
      `${labeled} labelled`,
      withoutCard && `${withoutCard} not in this gallery`,
      withoutClass && `${withoutClass} without a class`,
      unsaved && `${unsaved} not saved`,
      !store.isPersistent() && "lost on reload unless saved",
    ];
    for (const status of [getElement("label-count"), getElement("viewer-label-count")]) {
      status.textContent = statusParts.filter(Boolean).join(", ");
      status.className = unsaved ? "review" : "muted";
    }
    for (const button of document.querySelectorAll(".undo")) button.disabled = !store.canUndo();
    renderViewerLabel();
    editor.render();
  }

  function renderViewerLabel() {
    const annotation = store.getAnnotation(getCurrentRow()?.image);
    getElement("viewer-label").textContent = describeAnnotation(annotation);
    getElement("viewer-label").className = annotation?.label ? "good" : "review";
  }

  gallery.cards.forEach((card, index) => {
    card.querySelector(".confirm").onclick = () => {
      confirmLabel(rows[index]);
      gallery.restoreFocus();
    };
    card.querySelector("select").onchange = (event) => {
      const label = store.listClasses()[event.target.value];
      if (label) assignLabel(rows[index], label);
      else clearLabel(rows[index]);
      gallery.showCard(index);
    };
  });
  getElement("new-class").onsubmit = (event) => {
    event.preventDefault();
    const name = event.target.elements[0].value.trim();
    if (name) store.addClass(name);
    event.target.reset();
    gallery.restoreFocus();
  };
  Object.assign(keyBindings, {
    enter: () => applyAndAdvance(confirmLabel),
    g: () => keyBindings[0](),
    x: () => getCurrentRow() && clearLabel(getCurrentRow()),
    u: (event) => revert(event.shiftKey ? store.redo : store.undo),
    s: saveFeedback,
  });
  for (let digit = 0; digit < CLASS_KEY_COUNT; digit++) {
    keyBindings[digit] = () => {
      const label = store.listClasses()[digit];
      if (label) applyAndAdvance((row) => assignLabel(row, label));
    };
  }
  Object.assign(controlKeyBindings, { z: keyBindings.u, s: saveFeedback });
  for (const button of document.querySelectorAll(".undo")) button.onclick = () => revert(store.undo);
  getElement("save").onclick = saveFeedback;
  getElement("viewer-confirm").onclick = keyBindings.enter;
  document.addEventListener("currentcard", renderViewerLabel);
  addEventListener("beforeunload", (event) => {
    if (store.getCounts().unsaved) event.preventDefault();
  });
  render();
}
