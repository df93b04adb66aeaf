import { expect, test } from "@playwright/test"

test("the cart page shows the total", async ({ page }) => {
  await page.goto("/")
  await expect(page.getByRole("status")).toHaveText("$28.50")
})
