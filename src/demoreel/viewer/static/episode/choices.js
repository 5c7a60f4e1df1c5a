// What the user has chosen to see, kept from one episode to the next for as long as the tab is open.

export const chosen = (name, usual) => JSON.parse(sessionStorage.getItem(`choice ${name}`)) ?? usual;

export const choose = (name, value) => sessionStorage.setItem(`choice ${name}`, JSON.stringify(value));

/** Keep whether the user opens or closes this `details`. That a link has unfolded it is no choice. */
export function keepingFold(name, details, isUsuallyOpen = false) {
  details.open = chosen(name, isUsuallyOpen);
  details.querySelector("summary").addEventListener("click", () => choose(name, !details.open));
  return details;
}
