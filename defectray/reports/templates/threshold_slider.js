
// `sweep` is a `ThresholdSweep` of threshold_sweep.py.
function setUpThresholdSlider({ steps, modelIndex, goodCount, defectCount }) {
  const slider = getElement("threshold-slider");
  const formatFraction = (count, total) => `${count} of ${total}${total ? ` (${((100 * count) / total).toFixed(1)}%)` : ""}`;

  function showStep(index) {
    const { threshold, misses, falseRejects } = steps[index];
    slider.value = index;
    slider.ariaValueText = getElement("threshold-value").textContent = index === modelIndex ? threshold.toFixed(3) : threshold;
    getElement("miss-count").textContent = formatFraction(misses, defectCount);
    getElement("false-reject-count").textContent = formatFraction(falseRejects, goodCount);
    getElement("threshold-option").textContent = `--threshold=${threshold}`;
    getElement("reset-threshold").disabled = index === modelIndex;
  }

  slider.max = steps.length - 1;
  slider.oninput = () => showStep(slider.valueAsNumber);
  getElement("reset-threshold").onclick = () => showStep(modelIndex);
  showStep(modelIndex);
}
