// Reloads the page's content periodically, and preserves the focus, the selection and the output's scroll position.

const REFRESH_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 15000;

let isPointerDown = false;
addEventListener("pointerdown", () => (isPointerDown = true));
for (const eventName of ["pointerup", "pointercancel"]) {
  addEventListener(eventName, () => setTimeout(() => (isPointerDown = false)));
}

async function refreshContent() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (response.status === 401) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const newContent = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  if (isPointerDown || String(getSelection())) return;

  const focusedId = document.activeElement.id;
  const scrollTop = document.querySelector("pre")?.scrollTop;
  document.querySelector("main").replaceWith(newContent);
  if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
  document.querySelector("pre")?.scrollTo(0, scrollTop);
}

async function refreshPeriodically() {
  const staleNotice = document.getElementById("stale");
  if (!document.hidden) staleNotice.hidden = await refreshContent().then(() => true, () => false);
  setTimeout(refreshPeriodically, REFRESH_INTERVAL_MS);
}
setTimeout(refreshPeriodically, REFRESH_INTERVAL_MS);
