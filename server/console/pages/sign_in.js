import { signIn } from "../core/api.js";
import { useTitle } from "../core/router.js";
import { html, useLayoutEffect, useRef } from "../core/view.js";
import { Problem } from "../parts/basics.js";

export function SignIn({ reason }) {
  useTitle("Sign in");
  const token = useRef();
  useLayoutEffect(() => token.current.focus(), []);
  function submit(event) {
    event.preventDefault();
    signIn(token.current.value.trim());
  }
  return html`
    <main>
      <form class="panel padded stack sign-in" onSubmit=${submit}>
        <h1 class="brand"><img src="/console/icon.svg" alt="" width="28" height="28" />Sign in to crewledger</h1>
        <div class="field">
          <label for="token">Token</label>
          <input id="token" ref=${token} type="password" required pattern=${"\\s*[!-~]+\\s*"} autocomplete="off" />
        </div>
        <button class="primary">Sign in</button>
        <${Problem} error=${reason && { message: reason }} />
        <p class="quiet">
          The server's own is in <code>.crewledger/token</code>, or make one with <code>crewledger token create</code>.
        </p>
      </form>
    </main>
  `;
}
