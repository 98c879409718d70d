// What outlasts a reload. It is this tab's alone, and goes when the tab is closed.

export const kept = (name) => JSON.parse(sessionStorage.getItem(`sapwood ${name}`));

/** Returns whether there was room: browsers give a tab about 5 MB. No older value stays behind. */
export function keep(name, value) {
  sessionStorage.removeItem(`sapwood ${name}`);
  try {
    sessionStorage.setItem(`sapwood ${name}`, JSON.stringify(value));
  } catch {
    return false;
  }
  return true;
}
