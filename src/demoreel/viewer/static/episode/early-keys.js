// Keys that are pressed before the episode's page can act on them.

const pressed = [];
const note = (event) => pressed.push(event);
if (location.pathname === "/episode") addEventListener("keydown", note);

export function takeEarlyKeys() {
  removeEventListener("keydown", note);
  return pressed.splice(0);
}
