// Show the page that the address names.

import { element, problem } from "./dom.js";
import "./episode/early-keys.js";

// After Back, a page that the browser has kept would show the marks as they were.
addEventListener("pageshow", (event) => event.persisted && location.reload());

try {
  const page = await import(location.pathname === "/episode" ? "./episode/page.js" : "./overview/page.js");
  await page.show(document.body, new URLSearchParams(location.search));
} catch (error) {
  document.body.replaceChildren(element("main.failed", problem(error), element("a", { href: "/" }, "All episodes")));
}
