// Shows the completions that samples.py chose. Their text only ever becomes text nodes.
"use strict";

(() => {
  if (!report.samples.length) return;
  const [runs, slider, at, key, top, of, list] = ["run", "step", "at", "key", "top", "of", "list"].map((name) =>
    document.getElementById(`sample-${name}`),
  );
  // These would be invisible, or reorder the text around them.
  const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
  const spelled = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

  // One scale for all runs and steps, so that a collapse shows as fading. A few outliers do not set it.
  const entropies = Float32Array.from(
    report.samples.flatMap((run) => run.steps.flatMap((step) => step.samples.flatMap((each) => each.entropy ?? []))),
  ).sort();
  const hottest = Math.max(Math.ceil(2 * (entropies[Math.floor(0.98 * entropies.length)] ?? 0)) / 2, 0.5);
  top.textContent = hottest;

  function element(tag, className, text = "") {
    const made = document.createElement(tag);
    made.className = className;
    made.textContent = text.replace(CONTROLS, spelled);
    return made;
  }

  function token(text, entropy, fork) {
    const span = element("span", entropy === null ? "untrained" : fork ? "fork" : "", text);
    if (text.startsWith("\n")) span.classList.add("break");
    if (entropy === null) {
      span.title = "not trained";
    } else if (entropy !== undefined) {
      span.title = `entropy ${entropy}${fork ? ", a fork" : ""}`;
      // The root keeps small entropies apart, which is all that a trained policy has.
      const heat = Math.sqrt(Math.min(Math.max(entropy / hottest, 0), 1));
      span.style.background = `rgb(var(--heat) / ${(0.8 * heat).toFixed(2)})`;
    }
    return span;
  }

  function completion(sample) {
    const box = element("div", "completion", sample.text);
    const forks = new Set(sample.forks);
    sample.tokens?.forEach((text, n) => {
      if (n === sample.gap?.at) box.append(element("i", "gap", `${sample.gap.tokens} tokens left out`));
      box.append(token(text, sample.entropy?.[n], forks.has(n)));
    });
    return box;
  }

  const rewardText = (reward) => `Reward ${+reward.toPrecision(4)}`;

  function message({ gap, role, name, text, calls, reward }) {
    if (gap) return element("i", "gap", `${gap} messages left out`);
    const made = element("div", role === "assistant" ? "message reply" : "message");
    const head = made.appendChild(element("p", "speaker", name ? `${role}: ${name}` : role));
    if (reward !== null) head.append(element("b", "turn-reward", rewardText(reward)));
    if (text) made.append(element("div", "said", text));
    for (const [tool, values] of calls) {
      made.append(element("div", "call", tool ? `Calls ${tool} with ${values}` : "A call that cannot be read"));
    }
    return made;
  }

  function conversation(messages) {
    const box = element("div", "conversation");
    box.append(...messages.map(message));
    return box;
  }

  function folded(title, content) {
    const made = element("details", "");
    made.append(element("summary", "", title), content);
    return made;
  }

  function episode(sample) {
    const others = (sample.branches ?? []).map((each, n) => folded(`Branch ${n + 2}`, conversation(each)));
    if (sample.moreBranches) others.push(element("i", "gap", `${sample.moreBranches} more branches left out`));
    const tokens = folded("Token by token", completion(sample));
    return [element("h4", "", "Conversation"), conversation(sample.conversation), tokens, ...others];
  }

  function pictures(sample, urls) {
    const box = element("div", "images");
    for (const [n, url] of sample.images.map((index) => urls[index]).entries()) {
      const name = `Image ${n + 1} of the prompt`;
      const missing = element("i", "gap", `${name} is missing, or cannot be read`);
      box.append(url ? Object.assign(element("img", ""), { src: url, alt: name }) : missing);
    }
    if (sample.moreImages) box.append(element("i", "gap", `${sample.moreImages} more left out`));
    return box;
  }

  function card(sample, urls) {
    const facts = element("p", "facts");
    facts.append(element("b", "", sample.reward === null ? "No reward" : rewardText(sample.reward)));
    for (const [name, value] of sample.rewards ?? []) {
      facts.append(element("span", "tag", `${name} ${value === null ? "none" : +value.toPrecision(4)}`));
    }
    if (sample.origin) facts.append(element("span", "tag", sample.origin));
    if (sample.tokens) facts.append(element("span", "tag", `${sample.length} token${sample.length === 1 ? "" : "s"}`));
    if (sample.branches) facts.append(element("span", "tag", `${1 + sample.branches.length + sample.moreBranches} branches`));
    if (sample.cutOff) facts.append(element("span", "tag", "cut off"));
    const made = element("article", "card sample");
    made.append(facts, ...(sample.images ? [pictures(sample, urls)] : []));
    made.append(element("h4", "", "Prompt"), element("div", "prompt", sample.prompt));
    made.append(...(sample.conversation ? episode(sample) : [element("h4", "", "Completion"), completion(sample)]));
    if (sample.columns) made.append(element("h4", "", "The row's other columns"), extra(sample.columns));
    if (sample.extra) made.append(element("h4", "", "Logged by the rewards, and not trained on"), extra(sample.extra));
    return made;
  }

  function extra(pairs) {
    const box = element("dl", "extra");
    for (const [name, text] of pairs) {
      box.appendChild(element("div", "")).append(element("dt", "", name), element("dd", "", text));
    }
    return box;
  }

  const steps = () => report.samples[runs.selectedIndex].steps;
  // The browser would restore the controls after Back with no event, so the choice is kept in the history instead.
  const remember = () => history.replaceState({ run: runs.selectedIndex, wanted }, "");
  let wanted = history.state?.wanted ?? Infinity; // kept from run to run, to compare them at one step
  runs.selectedIndex = Math.min(history.state?.run ?? 0, report.samples.length - 1);

  function show() {
    const { step, samples, images } = steps()[slider.valueAsNumber];
    at.textContent = step;
    of.textContent = `From ${report.samples[runs.selectedIndex].run}, at step ${step}.`; // the menu may cut the name
    slider.setAttribute("aria-valuetext", step);
    list.replaceChildren(...samples.map((sample) => card(sample, images)));
    const shows = {
      entropy: samples.some((sample) => sample.entropy?.some((entropy) => entropy !== null)),
      fork: list.querySelector(".fork"),
      untrained: list.querySelector(".untrained"),
      tokens: samples.some((sample) => sample.tokens),
    };
    for (const line of key.children) line.hidden = !shows[line.dataset.shows];
    for (const box of list.querySelectorAll(".prompt, .extra, h4 + .completion, h4 + .conversation")) {
      if (box.scrollHeight <= box.clientHeight + 1) continue;
      box.tabIndex = 0;
      box.previousSibling.append(box.matches(".prompt") ? " (scroll up for its start)" : " (scroll down for its end)");
    }
  }

  function showRun() {
    const distances = steps().map(({ step }) => Math.abs(step - Math.min(wanted, steps().at(-1).step)));
    slider.max = distances.length - 1;
    slider.value = distances.indexOf(Math.min(...distances));
    show();
  }

  runs.addEventListener("change", showRun);
  slider.addEventListener("input", () => {
    wanted = steps()[slider.valueAsNumber].step;
    show();
  });
  for (const control of [runs, slider]) control.addEventListener("change", remember);
  showRun();
})();
