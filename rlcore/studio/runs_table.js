// Shows the table that runs_table.py has written, and reports its ticks and the clicks on its headings.
export default function ({ parentElement, data, setTriggerValue }) {
  const frame = parentElement.querySelector(".frame");
  const boxes = () => [...frame.querySelectorAll("tbody input")];
  // A tick is sent with every later one until the server shows it, so that none of several quick ones is lost.
  const pending = (frame.pending ??= new Map());

  if (frame.drawn !== data.table) {
    const focused = parentElement.activeElement?.getAttribute("aria-label");
    frame.innerHTML = frame.drawn = data.table;
    [...frame.querySelectorAll("[aria-label]")]
      .find((each) => each.getAttribute("aria-label") === focused)
      ?.focus({ preventScroll: true });
  }
  for (const box of boxes()) {
    if (pending.get(box.value) === box.defaultChecked) pending.delete(box.value);
    box.checked = pending.get(box.value) ?? box.defaultChecked;
  }

  frame.onchange = ({ target }) => {
    for (const box of target.closest("thead") ? boxes() : [target]) {
      pending.set(box.value, (box.checked = target.checked));
    }
    setTriggerValue("ticks", [...pending]);
  };
  frame.onclick = ({ target }) => {
    if (target.matches("th button")) setTriggerValue("sort", target.value);
  };
}
