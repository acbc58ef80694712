// The token. One that can only read is shared with new tabs; any other stays in its own tab.

export const token = () => sessionStorage.getItem("token") ?? localStorage.getItem("token") ?? "";

/** @param {string} given */
export const setToken = (given) => sessionStorage.setItem("token", given);

/** @param {string} accepted  @param {string | null} role */
export function remember(accepted, role) {
  if (role === "read") localStorage.setItem("token", accepted);
}
