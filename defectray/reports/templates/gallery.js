"use strict";
const getElement = (id) => document.getElementById(id);

// Shortcuts by lowercase key. `controlKeyBindings` require Ctrl or Cmd.
const keyBindings = {};
const controlKeyBindings = {};

// The filters and the current card. Dispatches "currentcard" on `document` when the current card changes.
function createGallery() {
  const cards = [...document.querySelectorAll(".card")];
  let currentIndex = -1;

  function setCurrentIndex(index) {
    if (index === currentIndex) return;
    cards[currentIndex]?.classList.remove("current");
    cards[index]?.classList.add("current");
    currentIndex = index;
    document.dispatchEvent(new Event("currentcard"));
  }

  function applyFilters() {
    const section = getElement("section").value;
    const classIndex = getElement("class").value;
    for (const card of cards) {
      const inSection = !section || card.dataset.sections.split(",").includes(section);
      card.hidden = !inSection || (classIndex !== "" && card.dataset.class !== classIndex);
    }
    if (cards[currentIndex]?.hidden) setCurrentIndex(-1);
    getElement("visible-count").textContent = `${cards.filter((card) => !card.hidden).length} of ${cards.length} images`;
  }

  // Take the focus from a control, so that Enter and Space do not activate it again.
  function restoreFocus() {
    const target = getElement("viewer").open ? getElement("viewer") : cards[currentIndex];
    if (target) target.focus({ preventScroll: true });
    else document.activeElement.blur();
  }

  function showCard(index) {
    if (cards[index].hidden) {
      getElement("section").value = getElement("class").value = "";
      applyFilters();
    }
    setCurrentIndex(index);
    restoreFocus();
    cards[index].scrollIntoView({ block: "nearest" });
  }

  function moveBy(offset) {
    const visibleCards = cards.filter((card) => !card.hidden);
    const index = visibleCards.indexOf(cards[currentIndex]);
    const card = visibleCards[index < 0 ? 0 : Math.max(0, Math.min(index + offset, visibleCards.length - 1))];
    if (card) showCard(cards.indexOf(card));
  }

  function handleKey(event) {
    const { key, target } = event;
    const isMenu = target.matches("select");
    const isOpenMenu = isMenu && CSS.supports("selector(:open)") && target.matches(":open");
    const isSliderKey = target.matches("input[type=range]") && key.startsWith("Arrow");
    const isActivation = key === "Enter" && target.matches("button, summary");
    if (isOpenMenu || isSliderKey || isActivation || target.matches("input[type=text]") || event.altKey) return;
    const hasControlKey = event.ctrlKey || event.metaKey;
    // A closed menu changes its value on arrow keys and letters.
    if (isMenu && !hasControlKey && (/^(\S|Arrow.*|Home|End|Page.*)$/u).test(key)) {
      event.preventDefault();
      if (key === "ArrowUp" || key === "ArrowDown") target.showPicker?.();
    }
    const action = (hasControlKey ? controlKeyBindings : keyBindings)[key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    if (event.repeat && !key.startsWith("Arrow")) return; // a held key must not label unseen images
    restoreFocus();
    action(event);
  }

  cards.forEach((card, index) => {
    for (const type of ["focusin", "pointerdown"]) card.addEventListener(type, () => setCurrentIndex(index));
  });
  getElement("section").onchange = getElement("class").onchange = () => {
    applyFilters();
    restoreFocus();
  };
  getElement("overlay").onchange = (event) => document.body.classList.toggle("hide-overlays", !event.target.checked);
  addEventListener("click", (event) => {
    const isPointerClick = event.detail > 0;
    if (isPointerClick && event.target.closest("button:not([type=submit]), #overlay")) restoreFocus();
  });
  addEventListener("keydown", handleKey);
  Object.assign(keyBindings, {
    arrowright: () => moveBy(1),
    arrowleft: () => moveBy(-1),
    h: () => getElement("overlay").click(),
  });
  applyFilters();
  return { cards, getCurrentIndex: () => currentIndex, showCard, moveBy, restoreFocus };
}
