
const GOOD = "good";
const FEEDBACK_HEADER = "image,label,group,feedback,alarm,predicted,score,other_labels,boxes";
const SAVED_LABEL_TTL_MS = 30 * 24 * 60 * 60 * 1000;
const isEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);

// The only state of the labels. `config` is a `FeedbackConfig` of feedback.py.
//
// An annotation is null or {label, boxes}. Its label is null if boxes were edited before a class was chosen.
// Each image has its own localStorage record, so that tabs do not overwrite each other's labels. A record has all the
// columns of feedback.csv, so that it outlives its card.
function createLabelStore(config, onChange) {
  const prefix = `defectray:${config.storeId}:`;
  const recordPrefix = `${prefix}image:`;
  const classesKey = `${prefix}classes`;
  const rowByImage = new Map(config.rows.map((row) => [row.image, row]));
  const formulaRegex = new RegExp(`^(?:${config.formulaPattern})`);
  const undoStack = [];
  const redoStack = [];
  let items = new Map(); // the parsed localStorage items that start with `prefix`
  let isPersistent = true;

  // A browser may deny localStorage to file: URLs, or run out of quota. The labels then stay in `items`.
  function accessStorage(operation) {
    try {
      if (isPersistent) operation();
    } catch {
      isPersistent = false;
    }
  }

  function readItems() {
    accessStorage(() => {
      const keys = Object.keys(localStorage).filter((key) => key.startsWith(prefix));
      items = new Map(keys.sort().map((key) => [key, JSON.parse(localStorage.getItem(key))]));
    });
  }

  function writeItem(key, value) {
    if (value) items.set(key, value);
    else items.delete(key);
    accessStorage(() => (value ? localStorage.setItem(key, JSON.stringify(value)) : localStorage.removeItem(key)));
  }

  function runTransaction(operation) {
    readItems();
    const result = operation();
    onChange();
    return result;
  }

  const isUnsaved = (record) => !isEqual(record.annotation, record.savedAnnotation);
  const listAllRecords = () => [...items].filter(([key]) => key.startsWith(recordPrefix)).map(([, record]) => record);

  function hasOtherContent(record) {
    const digest = rowByImage.get(record.image)?.digest;
    return Boolean(digest && record.digest) && digest !== record.digest;
  }

  const isCurrent = (record) => !hasOtherContent(record) && (record.runId === config.runId || isUnsaved(record));

  function getRecord(image) {
    const record = items.get(recordPrefix + image);
    return record && isCurrent(record) ? record : null;
  }

  const listRecords = () => listAllRecords().filter(isCurrent);
  const getAnnotation = (image) => getRecord(image)?.annotation ?? null;

  function writeAnnotation(image, annotation) {
    const { digest, group, predicted, score, boxes } = rowByImage.get(image);
    const savedAnnotation = getRecord(image)?.savedAnnotation ?? null;
    const columns = { image, digest, group, predicted, score, alarm: boxes[0]?.corners ?? [] };
    const record = { ...columns, annotation, savedAnnotation, runId: config.runId, time: Date.now() };
    writeItem(recordPrefix + image, annotation || savedAnnotation ? record : null);
  }

  function setAnnotation(image, after) {
    const before = getAnnotation(image);
    if (isEqual(before, after)) return;
    writeAnnotation(image, after);
    undoStack.push({ image, before, after });
    redoStack.length = 0;
  }

  // Return the image of the reverted step. A step that another tab has superseded is discarded.
  function revertStep(source, target) {
    while (source.length) {
      const { image, before, after } = source.pop();
      if (!isEqual(getAnnotation(image), after)) continue;
      writeAnnotation(image, before);
      target.push({ image, before: after, after: before });
      return image;
    }
    return null;
  }

  const listAddedClasses = () => items.get(classesKey) ?? [];
  const listLabels = (annotation) => (annotation ? [annotation.label, ...annotation.boxes.map((box) => box.label)] : []);
  const listUsedClasses = () => new Set(listRecords().flatMap((record) => listLabels(record.annotation)).filter(Boolean));
  const listClasses = () => [...new Set([...config.classes, ...listAddedClasses(), ...listUsedClasses()])];

  function addClass(name) {
    const isKnown = listClasses().some((other) => other.toLowerCase() === name.toLowerCase());
    if (!isKnown) writeItem(classesKey, [...listAddedClasses(), name]);
  }

  // Escape text that a spreadsheet would evaluate as a formula, as storage/tables.py does.
  const formatCell = (text) => `"${((formulaRegex.test(text) ? "'" : "") + text).replaceAll('"', '""')}"`;

  function formatLine({ image, group, predicted, score, alarm, annotation }) {
    const labels = [...new Set(listLabels(annotation))];
    const boxes = annotation.boxes.map(({ corners, label }) =>
      label === annotation.label ? corners : [...corners, labels.indexOf(label)],
    );
    const otherLabels = labels.slice(1).map((label) => label.replaceAll("|", "||"));
    const alarmText = annotation.label === GOOD ? alarm.join(" ") : "";
    return [
      ...[image, annotation.label, group ?? "", "true", alarmText, predicted ?? ""].map(formatCell),
      score ?? "",
      formatCell(otherLabels.join("|")),
      formatCell(boxes.length ? JSON.stringify(boxes) : ""),
    ].join(",");
  }

  // Return the content of feedback.csv, or null if there is nothing to save. Boxes without a class stay unsaved.
  function exportTable() {
    const records = listRecords().filter((record) => record.annotation?.label !== null);
    for (const record of records) {
      const saved = { ...record, savedAnnotation: record.annotation, runId: config.runId, time: Date.now() };
      writeItem(recordPrefix + record.image, record.annotation && saved);
    }
    const lines = records.filter((record) => record.annotation).map(formatLine);
    return records.length ? ["\ufeff" + FEEDBACK_HEADER, ...lines, ""].join("\r\n") : null;
  }

  function getCounts() {
    const records = listRecords();
    return {
      labeled: records.filter((record) => record.annotation?.label).length,
      withoutClass: records.filter((record) => record.annotation?.label === null).length,
      withoutCard: records.filter((record) => record.annotation?.label && !rowByImage.has(record.image)).length,
      unsaved: records.filter(isUnsaved).length,
    };
  }

  // Pages of version 0.1 kept one list of [image, label] per run.
  function importVersion1Labels() {
    for (const [image, label] of JSON.parse(localStorage.getItem(`defectray ${config.runId}`) ?? "[]")) {
      if (items.has(recordPrefix + image)) continue;
      const annotation = { label, boxes: [] };
      if (rowByImage.has(image)) writeAnnotation(image, annotation);
      else writeItem(recordPrefix + image, { image, alarm: [], annotation, savedAnnotation: null, runId: config.runId });
    }
    if (isPersistent) localStorage.removeItem(`defectray ${config.runId}`);
  }

  readItems();
  accessStorage(importVersion1Labels);
  for (const record of listAllRecords()) {
    const isExpired = record.runId !== config.runId && Date.now() - record.time > SAVED_LABEL_TTL_MS;
    const isOverwritten = hasOtherContent(record) && record.runId <= config.runId; // run ids sort by time
    if (isOverwritten || (isExpired && !isUnsaved(record))) writeItem(recordPrefix + record.image, null);
  }
  for (const type of ["storage", "focus"]) addEventListener(type, () => runTransaction(() => {}));
  return {
    getAnnotation,
    getCounts,
    listClasses,
    listUsedClasses,
    isPersistent: () => isPersistent,
    canUndo: () => undoStack.length > 0,
    updateAnnotation: (image, update) => runTransaction(() => setAnnotation(image, update(getAnnotation(image)))),
    undo: () => runTransaction(() => revertStep(undoStack, redoStack)),
    redo: () => runTransaction(() => revertStep(redoStack, undoStack)),
    addClass: (name) => runTransaction(() => addClass(name)),
    removeClass: (name) => runTransaction(() => writeItem(classesKey, listAddedClasses().filter((other) => other !== name))),
    exportTable: () => runTransaction(exportTable),
  };
}
