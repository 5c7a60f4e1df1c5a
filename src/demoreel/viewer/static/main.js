// Show the page that the address names.

import { element, problem } from "./dom.js";

try {
  const page = await import(location.pathname === "/episode" ? "./episode/page.js" : "./overview/page.js");
  await page.show(document.body, new URLSearchParams(location.search));
} catch (error) {
  document.body.replaceChildren(element("main.failed", problem(error), element("a", { href: "/" }, "All episodes")));
}
