import { expect, test } from "vitest"
import { loadCart, total } from "./cart.ts"

test("the total counts each item as often as it is in the cart", async () => {
  expect(total(await loadCart())).toBe(2850)
})
