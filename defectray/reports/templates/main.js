
const readJson = (id) => JSON.parse(getElement(id)?.textContent ?? "null");
const pageGallery = createGallery();
const pageViewer = createViewer(pageGallery);
if (getElement("feedback")) setUpFeedback(readJson("feedback"), pageGallery, pageViewer);
if (getElement("threshold-sweep")) setUpThresholdSlider(readJson("threshold-sweep"));
